"""The only layer that touches llama.cpp and ctypes. Except for parent/, only child processes import it."""
