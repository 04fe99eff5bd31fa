"""Loads weights and opens contexts as a plan says."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from strata_cli.llama.context import Context
from strata_cli.llama.library import llama, logged_failure
from strata_cli.llama.paging.kv_residence import kv_in_ram
from strata_cli.llama.parameters import Weights, context_parameters
from strata_cli.llama.threads import ThreadPool
from strata_cli.planning.plan import DISK, ExpertEngine, Part, Plan
from strata_cli.planning.spec import ModelSpec


class Loader:
    """Keep it alive as long as the models that it loads: llama.cpp holds pointers into their parameters."""

    def __init__(
        self,
        spec: ModelSpec,
        plan: Plan,
        devices: Sequence[ctypes.c_void_p],
        expert_buffer_type: Callable[[int], int],
        threads: ThreadPool,
        progress: Callable[[float], None],
    ) -> None:
        """`expert_buffer_type` gives ggml's buffer type for a layer's experts, when a GPU leaves them on the host."""
        self.spec, self.plan = spec, plan
        self._devices, self._expert_buffer_type = devices, expert_buffer_type
        self._threads, self._progress = threads, progress
        self._kept_alive: list[Weights] = []
        self._adapter: Any = None

    def load_weights(self, paths: Sequence[Path], undo: ExitStack, *, with_head: bool) -> int:
        plan, weights = self.plan, Weights(self.spec, separate_head=paths[0] == self.spec.draft and with_head)
        weights.parameters.load_mtp = with_head
        weights.place(plan, self._devices, self._expert_buffer_type)
        # llama.cpp uses a GPU's own pinned memory only when it maps nothing.
        is_mapped = plan.expert_engine is ExpertEngine.STRATA or not plan.pinned
        weights.read(mapped=is_mapped, table_on_disk=plan.size(Part.TABLE, DISK) > 0)
        # Repacking copies experts into a layout that neither the disk nor a GPU's cache can use.
        weights.parameters.use_extra_bufts = not (plan.size(Part.EXPERTS, DISK) or plan.expert_engine)
        handle = weights.load(self._progress)
        undo.callback(llama.llama_model_free, handle)
        self._kept_alive.append(weights)
        return handle

    def load_lora(self, model: int) -> None:
        """Every context that is opened after this applies it, but a draft head's. It is freed with the model."""
        if lora := self.spec.lora:
            self._adapter = llama.llama_adapter_lora_init(model, os.fsencode(lora.path))
            if not self._adapter:
                raise logged_failure(
                    f"llama.cpp can't load {lora.path}", "Pass an adapter that was made for this model."
                )

    def context_parameters(self) -> Any:
        return context_parameters(self.spec, self.plan)

    def open_context(self, model: int, parameters: Any, undo: ExitStack) -> Context:
        is_head = parameters.ctx_type == llama.LLAMA_CONTEXT_TYPE_MTP
        with kv_in_ram(frozenset() if is_head else self.plan.kv_in_ram, self._devices):
            context = Context(model, parameters, self._threads)
        undo.callback(context.close)
        if self.spec.lora and not is_head:
            scale = ctypes.c_float(self.spec.lora.scale)
            llama.llama_set_adapters_lora(context.handle, ctypes.byref(self._adapter), 1, ctypes.byref(scale))
        return context
