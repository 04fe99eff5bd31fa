"""The chat app's side of a conversation: saved chats, their preferences, and whatever answers them."""
