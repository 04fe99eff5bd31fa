"""Writes LoRA adapters as GGUF files."""

import gguf
import numpy as np

RANK, ALPHA = 4, 8.0


def write_adapter(path, halves, architecture="gpt-oss", kind="lora"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", kind)
    writer.add_float32("adapter.lora.alpha", ALPHA)
    for name, values in halves.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
