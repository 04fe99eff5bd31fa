"""JSON schemas and grammars for llguidance. It knows nothing of chats."""
