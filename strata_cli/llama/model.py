"""Loads a model as its plan says."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from strata_cli.base.errors import EngineError
from strata_cli.base.sampling import recommended_sampling
from strata_cli.llama.devices import find_devices
from strata_cli.llama.draft_head import load_head
from strata_cli.llama.expert_tiers import ExpertTiers
from strata_cli.llama.grammar import Grammars
from strata_cli.llama.kernels import Kernels, KernelsUnavailableError
from strata_cli.llama.library import Library, allocations, llama
from strata_cli.llama.loader import Loader
from strata_cli.llama.threads import ThreadPool
from strata_cli.llama.vision import Projector
from strata_cli.llama.vocabulary import Vocabulary
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import Part, Plan, make_plan
from strata_cli.planning.spec import ModelInfo, ModelSpec

_SHRINKS = (0.85, 0.85, 0.7, 0.5, None)  # of the memory that the plan took, after each failed allocation


def _shrunk(machine: Machine, plan: Plan, share: float, reserve: int) -> Machine:
    """The machine as it must really be, if the plan didn't fit. Something else may have taken memory meanwhile."""
    if not plan.gpu_layers:
        return replace(
            machine, ram=min(machine.ram, int((plan.total("RAM") - plan.size(Part.PREFIX_CACHE)) * share) + 2**30)
        )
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
        self._pool = ThreadPool(self._library, self.kernels, spec.options.threads or machine.cores)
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
        loader = Loader(spec, plan, self._devices, self._host_buffer_type(), self._pool, self._progress)
        self._kept_alive.append(loader)
        self._handle = loader.load_weights(spec.shards.paths, undo, with_head=with_head and not spec.draft)
        self.tiers = ExpertTiers(spec, plan, self.kernels, self._notices.append)
        undo.callback(self.tiers.close)
        parameters = loader.context_parameters()
        parameters.n_rs_seq = plan.draft_tokens if spec.shape.recurrent else 0
        if self.tiers.gpu_engine == "llama":
            parameters.moe_cache_size = plan.size(Part.EXPERT_CACHE)
            parameters.moe_cache_cpu_share = 1 - plan.pcie_frac
        self.context = loader.open_context(self._handle, parameters, undo)
        self.head = load_head(loader, self._handle, self.context, undo) if with_head else None
        self.projector = None
        if spec.projector:
            self.projector = Projector(spec.projector, self._handle, plan.threads, use_gpu=plan.gpu_layers > 0)

    def _host_buffer_type(self) -> int:
        """Pinned memory if the plan has it. Asked for the CPU's, llama.cpp picks the best, and Strata's is first."""
        call = self._library.call
        pinned = self.plan.pinned and call("ggml_backend_dev_host_buffer_type", ctypes.c_void_p, self._devices[0])
        return int(pinned or call("ggml_backend_cpu_buffer_type", ctypes.c_void_p))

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
