"""From tokens to events: UTF-8, the parser protocol, stop strings and scores."""
