"""Converts safetensors models to GGUF without torch, a slice of a tensor at a time."""
