"""The ways in which models write reasoning and tool calls, one file for each, and which of them a template shows."""
