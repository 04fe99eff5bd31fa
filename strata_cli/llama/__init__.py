"""The only layer that touches llama.cpp and ctypes. All but parent/ is imported in child processes only."""
