"""Loads a model as its plan says."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from strata_cli.backend.context import Context
from strata_cli.backend.devices import find_devices
from strata_cli.backend.draft_head import DraftHead
from strata_cli.backend.expert_tiers import ExpertTiers
from strata_cli.backend.grammar import Grammars
from strata_cli.backend.kernels import Kernels, KernelsUnavailableError
from strata_cli.backend.library import Library, allocations, llama, take_error
from strata_cli.backend.machine import Machine
from strata_cli.backend.plan import DISK, MOST_OUTPUTS, Part, Plan, make_plan
from strata_cli.backend.sampling import recommended_sampling
from strata_cli.backend.shape import EXPERT_TENSOR
from strata_cli.backend.spec import ModelInfo, ModelSpec
from strata_cli.backend.vision import Projector
from strata_cli.backend.vocabulary import Vocabulary
from strata_cli.base.errors import EngineError

_KV_TYPES = {"f16": 1, "int8": 8, "q4": 2}
_LOAD_COPIED, _LOAD_MAPPED = 0, 1
_LAZY_OFF, _LAZY_ON = 0, 2
_SHRINKS = (0.85, 0.85, 0.7, 0.5, None)  # of the memory that the plan took, after each failed allocation


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _shrunk(machine: Machine, plan: Plan, share: float, reserve: int) -> Machine:
    """The machine as it must really be, if the plan didn't fit. Something else may have taken memory meanwhile."""
    if not plan.gpu_layers:
        return replace(machine, ram=min(machine.ram, int((plan.total("RAM") - plan.size(Part.PARKED)) * share) + 2**30))
    gpus = (replace(gpu, free=int(plan.total(gpu.name) * share) + reserve) for gpu in machine.gpus)
    return replace(machine, gpus=tuple(gpus))


class Model:
    def __init__(self, spec: ModelSpec, progress: Callable[[float], None]) -> None:
        self._spec, self._progress = spec, progress
        self._library = Library()
        self._notices: list[str] = []
        self._kept_alive: list[object] = []
        self.kernels = self._load_kernels()
        machine, self._devices = find_devices(self._library, spec.options.rpc)
        self._gpus = machine.gpu_descriptions
        self._pool = self._library.new_thread_pool(spec.options.threads or machine.cores)
        if self.kernels:
            self.kernels.share_thread_pool(self._pool)
        self._load_what_fits(machine)
        self.tiers.warm(progress)
        if self.kernels:
            self.kernels.take_attention()
        self.vocabulary = Vocabulary(self._handle)
        self.grammars = Grammars(self.vocabulary)
        self.default_sampling = recommended_sampling(spec.shards.header.metadata)
        self.recurrent = llama.llama_model_is_recurrent(self._handle) or llama.llama_model_is_hybrid(self._handle)
        self.rewinds = not self.recurrent and not llama.llama_model_n_swa(self._handle)
        self.draft_tokens = llama.llama_n_rs_seq(self.context.handle) if self.recurrent else self.plan.draft_tokens

    def _load_kernels(self) -> Kernels | None:
        try:
            return Kernels(self._library) if self._spec.options.backend == "strata" else None
        except KernelsUnavailableError as error:
            self._notices.append(
                f"Strata's kernels can't be used: {error}. Running on ggml's, which are slower. "
                "Run the set-up script again to rebuild them."
            )
            return None

    def _load_what_fits(self, machine: Machine) -> None:
        options = self._spec.options
        for share in _SHRINKS:
            self.plan = make_plan(self._spec.shape, machine, options)
            allocations.clear()
            try:
                with ExitStack() as undo:
                    self._load(undo)
                    undo.pop_all()
                return
            except EngineError as error:
                if share is None or "alloc" not in str(error):
                    raise
                self._notices.append("Memory ran out while loading, so Strata is using less than it planned to.")
                machine = _shrunk(machine, self.plan, share, options.vram_reserve_mib * 2**20)
                options = replace(options, expert_cache="off" if options.expert_cache == "off" else "auto")

    def _load(self, undo: ExitStack) -> None:
        spec, plan = self._spec, self.plan
        with_head = bool(spec.shape.draft_layers and plan.draft_tokens)
        self._handle = self._load_weights(spec.shards.paths, undo, with_head=with_head and not spec.draft)
        self.tiers = ExpertTiers(spec, plan, self.kernels, self._notices.append)
        undo.callback(self.tiers.close)
        if spec.shards.header.architecture == "granitemoe":
            # llama.cpp sizes its graph by the count of tensors, and aborts when rotating a quantized cache overruns it.
            os.environ["LLAMA_ATTN_ROT_DISABLE"] = "1"
        parameters = self._context_parameters()
        parameters.n_rs_seq = plan.draft_tokens if spec.shape.recurrent else 0
        if self.tiers.gpu_engine == "llama":
            parameters.moe_cache_size = plan.size(Part.EXPERT_CACHE)
            parameters.moe_cache_cpu_share = 1 - plan.pcie_frac
        self.context = self._open_context(self._handle, parameters, undo)
        self.head = self._load_head(undo) if with_head else None
        self.projector = None
        if spec.projector:
            self.projector = Projector(spec.projector, self._handle, plan.threads, use_gpu=plan.gpu_layers > 0)

    def _load_weights(self, paths: Sequence[Path], undo: ExitStack, *, with_head: bool) -> int:
        plan, shape, parameters = self.plan, self._spec.shape, llama.llama_model_default_params()
        devices = (ctypes.c_void_p * (len(self._devices) + 1))(*(self._devices if plan.gpu_layers else ()))
        split = (ctypes.c_float * llama.llama_max_devices())(*plan.split)
        overrides = (_Override * 2)()
        if plan.gpu_layers and plan.experts_on_host:
            pattern = EXPERT_TENSOR.replace(r"(\d+)", f"({'|'.join(map(str, range(len(shape.layers))))})")
            overrides[0] = _Override(pattern.encode(), self._host_buffer_type())
        parameters.devices = ctypes.cast(devices, ctypes.c_void_p)
        parameters.tensor_buft_overrides = ctypes.cast(overrides, ctypes.c_void_p)
        parameters.tensor_split = split
        hidden_layers = self._spec.shards.header.number("{}.nextn_predict_layers")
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

    def _host_buffer_type(self) -> int:
        """Pinned memory if the plan has it. Asked for the CPU's, llama.cpp picks the best, and Strata's is first."""
        call = self._library.call
        pinned = self.plan.pinned and call("ggml_backend_dev_host_buffer_type", ctypes.c_void_p, self._devices[0])
        return int(pinned or call("ggml_backend_cpu_buffer_type", ctypes.c_void_p))

    def _context_parameters(self) -> Any:
        plan, options, parameters = self.plan, self._spec.options, llama.llama_context_default_params()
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
            parameters.yarn_orig_ctx = self._spec.shape.trained_context
        return parameters

    def _open_context(self, model: int, parameters: Any, undo: ExitStack) -> Context:
        try:
            context = Context(model, parameters, self._pool)
        except EngineError as error:
            raise EngineError(
                f"llama.cpp can't run this model: {error}.\nTry a smaller --max-context, or --kv f16."
            ) from None
        undo.callback(context.close)
        return context

    def _load_head(self, undo: ExitStack) -> DraftHead:
        draft = self._spec.draft
        model = self._load_weights([draft], undo, with_head=True) if draft else self._handle
        sizes = [
            (llama.llama_model_n_embd_out(each), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(each)))
            for each in (model, self._handle)
        ]
        if sizes[0] != sizes[1]:
            raise EngineError(f"{draft} was made for another model.\nPass this model's MTP head, or leave out --mtp.")
        parameters = self._context_parameters()
        parameters.ctx_type, parameters.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, self.context.handle
        parameters.n_ubatch = max(parameters.n_batch // 4, MOST_OUTPUTS)
        parameters.n_ctx += 256  # guesses for one slot stay in its cache while the next slot drafts
        return DraftHead(self.context, self._open_context(model, parameters, undo), sizes[0][0])

    def info(self) -> ModelInfo:
        vocabulary = self.vocabulary
        return ModelInfo(
            plan=self.plan,
            gpus=self._gpus,
            kernels=self.kernels.description if self.kernels else None,
            expert_engine=self.tiers.gpu_engine,
            notices=tuple(dict.fromkeys(self._notices)),
            allocated=dict(+allocations),
            vocabulary_size=vocabulary.size,
            special_tokens=vocabulary.special,
            bos_text=vocabulary.decode([vocabulary.bos]),
            eos_text=vocabulary.decode([vocabulary.eos]),
            sees_pictures=self.projector is not None,
            drafts_with_head=self.head is not None,
        )
