"""Who holds which cells of the KV cache, and what can be reused: in a slot, from RAM or from disk."""
