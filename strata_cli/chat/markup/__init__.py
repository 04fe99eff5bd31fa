"""What all formats share: from a description of one, it reads replies, writes calls and writes grammars.

Readers are generators that yield when they need more text. So the code reads like a parser of whole strings, and the
result can't depend on where the text was cut.
"""
