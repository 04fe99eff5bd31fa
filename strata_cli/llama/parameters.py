"""A plan in llama.cpp's terms: the parameters of a model and of its contexts."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strata_cli.llama.library import llama, logged_failure
from strata_cli.packs.header import Header
from strata_cli.planning.plan import MOST_OUTPUTS, SHORT_BATCH, Plan
from strata_cli.planning.shape import EXPERT_TENSOR, vocabulary_size
from strata_cli.planning.spec import ModelSpec

_KV_TYPES = {"f16": 1, "int8": 8, "q4": 2}
LOAD_COPIED, _LOAD_MAPPED = 0, 1
_LAZY_OFF, _LAZY_ON = 0, 2


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _buffer_overrides(types: Mapping[int, int]) -> Any:
    """llama.cpp's tensor_buft_overrides, from a buffer type for each layer's experts."""
    by_type: dict[int, list[str]] = {}
    for layer, buffer_type in types.items():
        by_type.setdefault(buffer_type, []).append(str(layer))
    patterns = {kind: EXPERT_TENSOR.replace(r"\d+", "|".join(layers)).encode() for kind, layers in by_type.items()}
    return (_BufferOverride * (len(patterns) + 1))(*(_BufferOverride(text, kind) for kind, text in patterns.items()))


def metadata_overrides(values: Mapping[str, bool | int | str]) -> Any:
    """llama.cpp's kv_overrides. An empty one ends the list."""
    overrides = (llama.llama_model_kv_override * (len(values) + 1))()
    for override, (key, value) in zip(overrides[:-1], values.items(), strict=True):
        override.key = key.encode()[:127]
        if isinstance(value, str):
            override.tag, override.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, bool):
            override.tag, override.value.val_bool = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        else:
            override.tag, override.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return overrides


def load_model(paths: Sequence[Path], parameters: Any) -> int:
    names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
    if not (handle := llama.llama_model_load_from_splits(names, len(names), parameters)):
        raise logged_failure(f"llama.cpp can't load {paths[0]}", "If the file is damaged, download it again.")
    return int(handle)


class Weights:
    """How to load the model's files, or a separate draft head's. llama.cpp points into this until they are freed."""

    def __init__(self, spec: ModelSpec, *, separate_head: bool = False) -> None:
        self._spec, self._is_head = spec, separate_head
        self._paths: Sequence[Path] = [spec.draft] if separate_head and spec.draft else spec.shards.paths
        self._metadata: dict[str, int | str] = {}
        self._pointed_to: list[object] = []
        self.parameters = llama.llama_model_default_params()
        self.parameters.load_mtp = separate_head or (bool(spec.shape.draft_layers) and not spec.draft)
        self._use([], 0, ())
        header = spec.shards.header
        if not separate_head and not spec.shape.nextn_layers and header.number("{}.nextn_predict_layers"):
            # Some architectures insist on the weights of every layer that is declared.
            self._metadata[f"{header.architecture}.block_count"] = len(spec.shape.layers)
            self._metadata[f"{header.architecture}.nextn_predict_layers"] = 0

    def _use(self, devices: Sequence[ctypes.c_void_p], layers: int, split: Sequence[float]) -> None:
        listed = (ctypes.c_void_p * (len(devices) + 1))(*devices)
        shares = (ctypes.c_float * llama.llama_max_devices())(*split)
        self.parameters.devices, self.parameters.tensor_split = ctypes.cast(listed, ctypes.c_void_p), shares
        self.parameters.n_gpu_layers = layers
        self._pointed_to += [listed, shares]

    def place(self, plan: Plan, devices: Sequence[ctypes.c_void_p], expert_type: Callable[[int], int | None]) -> None:
        """`expert_type` gives the buffer type of a layer's experts when they are on the host."""
        shape, layers = self._spec.shape, len(self._spec.shape.layers)
        if not plan.gpu_layers:
            return
        if self._is_head:  # all of it goes with the model's output
            self._use([devices[plan.gpus.index(plan.layer_places[-1])]], -1, ())
        else:
            self._use(devices, plan.gpu_layers + shape.nextn_layers, plan.split)
        has_host_layers = plan.experts_on_host and not self._is_head
        on_host = [layer for layer in range(layers) if has_host_layers and layer not in plan.whole_layers]
        if plan.head_experts_on_host and self.parameters.load_mtp:
            on_host += range(layers, layers + len(shape.draft_layers))
        overrides = _buffer_overrides({layer: kind for layer in on_host if (kind := expert_type(layer))})
        self.parameters.tensor_buft_overrides = ctypes.cast(overrides, ctypes.c_void_p)
        self._pointed_to.append(overrides)

    def read(self, *, mapped: bool, table_on_disk: bool) -> None:
        self.parameters.load_mode = _LOAD_MAPPED if mapped else LOAD_COPIED
        self.parameters.lazy_mode = _LAZY_ON if table_on_disk else _LAZY_OFF

    def simulate(self, header: Header) -> None:
        """Allocates and reads nothing. Building the tokenizer would take most of the time, so that is left out."""
        self.read(mapped=False, table_on_disk=False)
        self.parameters.no_alloc = True
        tokens = vocabulary_size(header)
        if header.number("{}.vocab_size", tokens) == tokens:  # otherwise the architecture has a use for the difference
            self._metadata |= {"tokenizer.ggml.model": "none", f"{header.architecture}.vocab_size": tokens}

    def load(self, progress: Callable[[float], None] = lambda _: None) -> int:
        metadata = metadata_overrides(self._metadata)

        @llama.llama_progress_callback  # type: ignore[untyped-decorator]
        def callback(done: float, _: object) -> bool:
            progress(done)
            return True

        self.parameters.kv_overrides, self.parameters.progress_callback = metadata, callback
        self._pointed_to += [metadata, callback]
        return load_model(self._paths, self.parameters)


def context_parameters(spec: ModelSpec, plan: Plan) -> Any:
    options, parameters = spec.options, llama.llama_context_default_params()
    if options.kv != "f16":
        os.environ["LLAMA_ATTN_ROT_DISABLE"] = str(int(not plan.rotates_kv))
    parameters.n_ctx = max(plan.context, 256)
    parameters.n_batch = parameters.n_ubatch = max(plan.prefill, MOST_OUTPUTS)
    parameters.n_seq_max = plan.sequences
    parameters.n_rs_seq = plan.snapshots  # llama.cpp drops them where there is no state, or no way to roll it back
    parameters.n_outputs_max = MOST_OUTPUTS
    parameters.n_threads = parameters.n_threads_batch = plan.threads
    parameters.type_k = parameters.type_v = _KV_TYPES[options.kv]
    parameters.kv_unified, parameters.swa_full, parameters.no_perf = True, False, True
    if options.rope_scale and options.rope_scale > 1:
        parameters.rope_scaling_type = llama.LLAMA_ROPE_SCALING_TYPE_YARN
        parameters.rope_freq_scale = 1 / options.rope_scale
        parameters.yarn_orig_ctx = spec.shape.trained_context
    return parameters


def head_parameters(spec: ModelSpec, plan: Plan, target: int) -> Any:
    parameters = context_parameters(spec, plan)
    parameters.ctx_type, parameters.ctx_other, parameters.n_rs_seq = llama.LLAMA_CONTEXT_TYPE_MTP, target, 0
    parameters.n_ubatch = max(min(parameters.n_batch // 4, SHORT_BATCH), MOST_OUTPUTS)
    parameters.n_ctx += 256  # guesses for one slot stay in its cache while the next slot drafts
    return parameters
