"""Tools in the chat, from MCP servers. Only `connection.py` imports the SDK, and only once there is a server."""

MOST_CALLS = 50  # for one message, by default. It is here so that `strata --help` needs none of the modules.
