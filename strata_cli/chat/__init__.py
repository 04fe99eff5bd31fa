"""Conversations: their prompts, each model family's format, and the parsing of reasoning and tool calls."""
