"""Turns a plan into llama.cpp's parameters, and so into weights and contexts."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError
from strata_cli.llama.context import Context
from strata_cli.llama.library import llama, take_error
from strata_cli.llama.threads import ThreadPool
from strata_cli.planning.plan import DISK, MOST_OUTPUTS, Part, Plan
from strata_cli.planning.shape import EXPERT_TENSOR
from strata_cli.planning.spec import ModelSpec

_KV_TYPES = {"f16": 1, "int8": 8, "q4": 2}
_LOAD_COPIED, _LOAD_MAPPED = 0, 1
_LAZY_OFF, _LAZY_ON = 0, 2


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Loader:
    """It must outlive what it loads."""

    def __init__(
        self,
        spec: ModelSpec,
        plan: Plan,
        devices: Sequence[ctypes.c_void_p],
        expert_buffer_type: int,
        threads: ThreadPool,
        progress: Callable[[float], None],
    ) -> None:
        self.spec, self.plan = spec, plan
        self._devices, self._expert_buffer_type = devices, expert_buffer_type
        self._threads, self._progress = threads, progress
        self._kept_alive: list[object] = []

    def load_weights(self, paths: Sequence[Path], undo: ExitStack, *, with_head: bool) -> int:
        plan, shape, parameters = self.plan, self.spec.shape, llama.llama_model_default_params()
        devices = (ctypes.c_void_p * (len(self._devices) + 1))(*(self._devices if plan.gpu_layers else ()))
        split = (ctypes.c_float * llama.llama_max_devices())(*plan.split)
        overrides = (_Override * 2)()
        if plan.gpu_layers and plan.experts_on_host:
            pattern = EXPERT_TENSOR.replace(r"(\d+)", f"({'|'.join(map(str, range(len(shape.layers))))})")
            overrides[0] = _Override(pattern.encode(), self._expert_buffer_type)
        parameters.devices = ctypes.cast(devices, ctypes.c_void_p)
        parameters.tensor_buft_overrides = ctypes.cast(overrides, ctypes.c_void_p)
        parameters.tensor_split = split
        hidden_layers = self.spec.shards.header.number("{}.nextn_predict_layers")
        parameters.n_gpu_layers = plan.gpu_layers + hidden_layers if plan.gpu_layers else 0
        parameters.load_mode = _LOAD_COPIED if plan.pinned else _LOAD_MAPPED
        parameters.lazy_mode = _LAZY_ON if plan.size(Part.TABLE, DISK) else _LAZY_OFF
        # Repacking copies experts into a layout that neither the disk nor a GPU's cache can use.
        parameters.use_extra_bufts = not (plan.size(Part.EXPERTS, DISK) or plan.size(Part.EXPERT_CACHE))
        parameters.load_mtp = with_head
        callback = llama.llama_progress_callback(lambda done, _: self._progress(done) or True)
        parameters.progress_callback = callback
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        handle = llama.llama_model_load_from_splits(names, len(paths), parameters)
        if not handle:
            raise EngineError(
                f"llama.cpp can't load {paths[0]}: {take_error()}.\nIf the file is damaged, download it again."
            )
        undo.callback(llama.llama_model_free, handle)
        self._kept_alive += [devices, split, overrides]  # llama.cpp holds on to these pointers
        return int(handle)

    def context_parameters(self) -> Any:
        plan, options, parameters = self.plan, self.spec.options, llama.llama_context_default_params()
        if self.spec.shards.header.architecture == "granitemoe":
            # llama.cpp sizes its graph by the count of tensors, and aborts when rotating a quantized cache overruns it.
            os.environ["LLAMA_ATTN_ROT_DISABLE"] = "1"
        parameters.n_ctx = max(plan.context, 256)
        parameters.n_batch = parameters.n_ubatch = max(plan.prefill, MOST_OUTPUTS)
        parameters.n_seq_max = options.parallel
        parameters.n_outputs_max = MOST_OUTPUTS
        parameters.n_threads = parameters.n_threads_batch = plan.threads
        parameters.type_k = parameters.type_v = _KV_TYPES[options.kv]
        parameters.kv_unified, parameters.swa_full, parameters.no_perf = True, False, True
        if options.rope_scale and options.rope_scale > 1:
            parameters.rope_scaling_type = llama.LLAMA_ROPE_SCALING_TYPE_YARN
            parameters.rope_freq_scale = 1 / options.rope_scale
            parameters.yarn_orig_ctx = self.spec.shape.trained_context
        return parameters

    def open_context(self, model: int, parameters: Any, undo: ExitStack) -> Context:
        try:
            context = Context(model, parameters, self._threads)
        except EngineError as error:
            raise EngineError(
                f"llama.cpp can't run this model: {error}.\nTry a smaller --max-context, or --kv f16."
            ) from None
        undo.callback(context.close)
        return context
