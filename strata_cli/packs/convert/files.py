"""Which of a checkpoint's files a conversion reads. It is quick to import."""

import re
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
POOLING_CONFIG = "1_Pooling/config.json"  # the one file that is in a subfolder

_NEEDED_FILE = re.compile(
    r"(config|generation_config|preprocessor_config|adapter_config|chat_template)\.json"
    r"|(tokenizer|tokenizer_config|added_tokens|special_tokens_map)\.json"
    r"|(modules|sentence_bert_config|config_sentence_transformers|1_Pooling/config)\.json"
    r"|chat_template\.jinja|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)


def is_needed(path: str) -> bool:
    return bool(_NEEDED_FILE.fullmatch(path))


def checkpoint_files(folder: Path) -> list[Path]:
    """Every file that may affect a conversion. That is any safetensors file, since an index can name any."""
    paths = (path for path in folder.iterdir() if is_needed(path.name) or path.suffix == ".safetensors")
    return sorted(path for path in (*paths, folder / POOLING_CONFIG) if path.is_file())
