"""What crosses the boundary between the engine's process and its parent."""
