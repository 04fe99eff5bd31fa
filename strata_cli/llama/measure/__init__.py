"""Finding things out by running llama.cpp: buffers' sizes, whether a head works, and a GPU's speed."""
