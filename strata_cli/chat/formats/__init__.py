"""Divides a reply into reasoning, answer and calls as it is written.

Each syntax is a generator that reads from a Scanner and yields when it needs more text. So the code reads like a
parser of whole strings, and the result can't depend on where the text was cut.
"""
