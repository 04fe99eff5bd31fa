"""Names a model and its settings, so that a saved state is only ever given to what would have computed the same."""

import os
from importlib import metadata
from pathlib import Path

from xxhash import xxh3_128

from strata_cli.planning.spec import ModelSpec

_KEY_VERSION = 1  # raising it leaves every saved conversation unused
_HASHED_WHOLE = 2**28  # bytes
_SAMPLES, _SAMPLE_BYTES = 64, 2**16


def _content(path: Path) -> str:
    """A file's fingerprint. Hashing a large one would take minutes, so samples and its modification time stand in."""
    status, digest = path.stat(), xxh3_128()
    whole = status.st_size <= _HASHED_WHOLE
    with path.open("rb") as file:
        for start in range(0, status.st_size, _SAMPLE_BYTES if whole else status.st_size // _SAMPLES):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{digest.hexdigest()} {status.st_size} {0 if whole else status.st_mtime_ns}"


def state_key(spec: ModelSpec, context: int, *, with_head: bool) -> str:
    options = spec.options
    files = [*spec.shards.paths, spec.projector, spec.draft if with_head else None]
    has_long_rope = any("rope_factors_long" in tensor.name for tensor in spec.shards.tensors)
    facts = (
        _KEY_VERSION,
        metadata.version("llama-cpp-python"),
        [path and _content(path) for path in files],
        (options.kv, options.rope_scale or 1, options.backend, with_head),
        context if has_long_rope else 0,  # it picks its factors by the size of the context
        os.environ.get("LLAMA_ATTN_ROT_DISABLE"),
        *([_content(spec.lora.path), spec.lora.scale] if spec.lora else []),
    )
    return xxh3_128(repr(facts).encode()).hexdigest()
