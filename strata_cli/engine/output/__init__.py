"""From tokens to events: UTF-8, the parser protocol, grammars, stop strings and scores."""
