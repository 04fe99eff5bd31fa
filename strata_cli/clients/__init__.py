"""Finding, starting and calling a server, and pointing other programs at it."""
