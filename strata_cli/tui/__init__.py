"""The terminal apps. They see events and saved chats, never the engine."""
