"""Conversations: templates, model families, reasoning and tool-call parsing, grammars and saved chats."""
