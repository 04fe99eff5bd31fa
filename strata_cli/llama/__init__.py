"""The only layer that touches llama.cpp and ctypes. Its native modules are imported in child processes only."""
