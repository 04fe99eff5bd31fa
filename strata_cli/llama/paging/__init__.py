"""Which of a model's bytes are in RAM: the disk tier, mapped pages, and a KV cache kept beside a GPU."""
