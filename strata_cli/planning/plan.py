"""The placement plan: what goes in VRAM, in RAM and on disk. `make_plan` is a pure function."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.text import format_size
from strata_cli.planning.machine import Machine
from strata_cli.planning.shape import Layer, ModelShape

MIB, GIB = 2**20, 2**30
RAM, DISK = "RAM", "disk"
MOST_OUTPUTS = 64  # rows of logits per step, each as long as the vocabulary

_CONTEXTS = (65_536, 32_768, 16_384, 8192)
_GPU_PREFILLS = (8192, 4096, 2048)  # every chunk uploads nearly every expert, so they are as large as VRAM allows
_CPU_PREFILL = 512
_KV_BYTES = {"f16": 2.0, "int8": 34 / 32, "q4": 18 / 32}
_RAM_RESERVE = 768 * MIB  # for Strata's two processes and the system
_CONTEXT_SHARE = 0.25  # a default context may take this much of the memory that would otherwise hold experts


class Part(StrEnum):
    DENSE = "dense weights"
    KV = "KV cache"
    STATE = "recurrent state"
    COMPUTE = "compute buffers"
    PROJECTOR = "projector"
    DRAFT_HEAD = "draft head"
    EXPERT_CACHE = "expert cache"
    EXPERTS = "experts"
    TABLE = "n-gram table"
    PREFIX_CACHE = "parked conversations"


class DoesNotFitError(StrataError):
    def __init__(self, place: str, shortfall: int, advice: str = "") -> None:
        super().__init__(place, shortfall, advice)
        self.place, self.shortfall, self.advice = place, shortfall, advice

    def __str__(self) -> str:
        return f"The model needs {format_size(self.shortfall)} more than {self.place} has to spare.\n{self.advice}"


@dataclass(frozen=True)
class Plan:
    context: int
    prefill: int
    threads: int
    draft_tokens: int
    gpu_layers: int  # counted from the output, which is one of them
    split: tuple[float, ...]
    homes: tuple[str, ...]  # the place of each layer, and then of the output
    places: Mapping[str, Mapping[Part, int]]  # bytes, by GPU name, RAM or DISK
    experts_on_host: bool
    pinned: bool
    pcie_frac: float

    def size(self, part: Part, place: str | None = None) -> int:
        return sum(parts.get(part, 0) for name, parts in self.places.items() if place in (None, name))

    def total(self, place: str) -> int:
        return sum(self.places.get(place, {}).values())


class _Draft:
    """The memory that one choice of context, prefill chunk and GPU layers takes before any expert is placed."""

    def __init__(
        self, shape: ModelShape, machine: Machine, options: EngineOptions, context: int, prefill: int, gpu_layers: int
    ) -> None:
        self.shape, self.machine, self.options = shape, machine, options
        self.context, self.prefill, self.gpu_layers = context, min(prefill, max(context, MOST_OUTPUTS)), gpu_layers
        default_drafts = 3 if shape.recurrent else 24  # each draft token costs a snapshot of the recurrent state
        self.draft_tokens = default_drafts if options.spec is None else options.spec
        self.room = {gpu.name: max(0, gpu.free - options.vram_reserve_mib * MIB) for gpu in machine.gpus}
        shares = list(map(float, options.tensor_split.split(",") if options.tensor_split else self.room.values()))
        self.split = tuple(share / (sum(shares) or 1) for share in shares)
        self.homes = [self._home(index) for index in range(len(shape.layers) + 1)]
        self.places: dict[str, Counter[Part]] = {name: Counter() for name in (*self.room, RAM, DISK)}
        self._place_fixed_parts()

    def _home(self, index: int) -> str:
        """As llama.cpp deals out the layers. An MTP head's layers count, loaded or not."""
        layers = len(self.shape.layers)
        first, hidden = layers + 1 - self.gpu_layers, len(self.shape.draft_layers)
        if index < first:
            return RAM
        share = (index - first + hidden * (index == layers)) / (self.gpu_layers + hidden)
        return self.machine.gpus[min(bisect_right(list(accumulate(self.split)), share), len(self.split) - 1)].name

    def _kv_bytes(self, layer: Layer) -> int:
        window = self.shape.sliding_window * self.options.parallel + self.prefill
        cells = min(self.context, window) if layer.sliding else self.context
        return int(-(-cells // 256) * 256 * layer.kv_values * _KV_BYTES[self.options.kv])

    def _place_fixed_parts(self) -> None:
        shape, places, last = self.shape, self.places, self.homes[-1]
        for layer, home in zip(shape.layers, self.homes, strict=False):
            places[home][Part.DENSE] += layer.dense_bytes
            places[home][Part.KV] += self._kv_bytes(layer)
            places[home][Part.STATE] += layer.state_bytes * self.options.parallel * (1 + self.draft_tokens)
        places[RAM][Part.DENSE] += shape.embedding_bytes
        places[last][Part.DENSE] += shape.output_bytes or (shape.embedding_bytes if last != RAM else 0)
        places[self.homes[0]][Part.PROJECTOR] += shape.projector_bytes * 3 // 2  # with its own compute buffer

        logits, mask = MOST_OUTPUTS * shape.vocabulary * 4, self.prefill * self.context * 2
        activations = max(self.prefill * shape.activation_width * 4, logits)
        for home in set(self.homes):
            places[home][Part.COMPUTE] += activations + mask
        if RAM not in self.homes:
            places[RAM][Part.COMPUTE] += mask + self.prefill * shape.hidden * 8
        for layer in shape.draft_layers if self.draft_tokens else ():
            places[last][Part.DRAFT_HEAD] += layer.dense_bytes + layer.expert_bytes + self._kv_bytes(layer)
            places[last][Part.DRAFT_HEAD] += (activations + mask) // 4 * bool(layer.kv_values)

    def spare(self, place: str) -> int:
        used = {name: parts.total() for name, parts in self.places.items()}
        if place != RAM:
            return self.room[place] - used[place]
        shared = sum(used[gpu.name] for gpu in self.machine.gpus if gpu.integrated)
        return self.machine.ram - _RAM_RESERVE - used[RAM] - shared

    def _require_room(self) -> None:
        for place in (*self.room, RAM):
            if self.spare(place) < 0:
                raise DoesNotFitError(place, -self.spare(place))

    def _place_experts_on_gpus(self) -> int:
        """Returns the bytes of experts that the host must supply."""
        needs: Counter[str] = Counter()
        for layer, home in zip(self.shape.layers, self.homes, strict=False):
            needs[home] += layer.expert_bytes
        gpus, cache = [name for name in self.room if needs[name]], self.options.expert_cache
        forced_off = (
            cache != "auto" or self.options.ram_budget_gib is not None or self.options.expert_engine == "strata"
        )
        if not forced_off and not needs[RAM] and all(needs[name] <= self.spare(name) for name in gpus):
            for name in gpus:
                self.places[name][Part.EXPERTS] = needs[name]
            return 0
        if gpus:
            # A big batch uploads a layer's experts to the first GPU, and a small one brings activations to the CPU.
            self.places[gpus[0]][Part.COMPUTE] += max(layer.expert_bytes for layer in self.shape.layers)
            self.places[RAM][Part.COMPUTE] += self.prefill * self.shape.activation_width * 4 * (RAM not in self.homes)
            self._require_room()
        if gpus and cache != "off" and not any(gpu.integrated for gpu in self.machine.gpus):
            shares = {name: share for name, share in zip(self.room, self.split, strict=True) if name in gpus}
            shares = {name: share / sum(shares.values()) for name, share in shares.items()}
            most = min(min(self.spare(name), needs[name]) / shares[name] for name in gpus)
            size = most if cache == "auto" else min(int(cache) * MIB, sum(needs[name] for name in gpus))
            # llama.cpp wants room for one token's experts, and as many again that stay zero.
            least = (
                4 * self.shape.experts_used * self.shape.expert_bytes // self.shape.experts // len(self.shape.layers)
            )
            for name in gpus if size >= least * len(gpus) else ():
                self.places[name][Part.EXPERT_CACHE] = int(size * shares[name])
            self._require_room()
        return self.shape.expert_bytes

    def _place_in_ram(self, experts: int) -> None:
        shape, options, ram, disk = self.shape, self.options, self.places[RAM], self.places[DISK]
        spare = self.spare(RAM) - (options.prefix_cache_mib or 0) * MIB
        table_fits = experts + shape.table_bytes + 4 * GIB <= spare and options.ram_budget_gib is None
        table_in_ram = options.ple_io == "ram" or (options.ple_io == "auto" and table_fits)
        (ram if table_in_ram else disk)[Part.TABLE] = shape.table_bytes
        spare -= ram[Part.TABLE]
        if experts > spare and options.prefix_cache_mib is None:
            spare -= 256 * MIB  # even when experts spill, a conversation or two is worth parking
        # Reading from disk takes room for a whole layer's experts, since a prompt chunk uses nearly all of them.
        least = min(experts, 2 * max(layer.expert_bytes for layer in shape.layers))
        budget = max(spare, least) if options.ram_budget_gib is None else int(options.ram_budget_gib * GIB)
        if budget < least:
            raise StrataError(
                f"--ram-budget-gib {options.ram_budget_gib:g} is too small for this model.\n"
                f"Give it at least {least / GIB + 0.005:.2f}."
            )
        ram[Part.EXPERTS] = min(experts, budget)
        disk[Part.EXPERTS] = experts - ram[Part.EXPERTS]
        spare = self.spare(RAM)
        default = min(4 * GIB, max(spare // 2, min(spare, 256 * MIB), 0))
        ram[Part.PREFIX_CACHE] = default if options.prefix_cache_mib is None else options.prefix_cache_mib * MIB

    def complete(self) -> Plan:
        self._require_room()
        host_experts = self._place_experts_on_gpus()
        self._place_in_ram(host_experts)
        self._require_room()
        local_card = any(not gpu.integrated and not gpu.name.startswith("RPC") for gpu in self.machine.gpus)
        # Pinned memory uploads at the link's full speed but can't be paged out, so it needs RAM to spare.
        pinned = local_card and self.gpu_layers > 0 and host_experts > 0 and not self.places[DISK][Part.EXPERTS]
        pinned = pinned and self.spare(RAM) >= 4 * GIB
        return Plan(
            context=self.context,
            prefill=self.prefill,
            threads=self.options.threads or self.machine.cores,
            draft_tokens=self.draft_tokens,
            gpu_layers=self.gpu_layers,
            split=self.split,
            homes=tuple(self.homes),
            places={name: dict(+parts) for name, parts in self.places.items() if +parts},
            experts_on_host=host_experts > 0,
            pinned=pinned,
            pcie_frac=(0.5 if pinned else 0.2) if self.options.pcie_frac is None else self.options.pcie_frac,
        )


def _longest_context(shape: ModelShape, options: EngineOptions) -> int:
    longest = int(shape.trained_context * (options.rope_scale or 1))
    if options.max_context and options.max_context > longest:
        raise StrataError(
            f"--max-context {options.max_context:,} is past the {longest:,} tokens that this model can take.\n"
            f"Lower it, or add --rope-scale {-(-options.max_context // shape.trained_context)}."
        )
    return longest


def _is_modest(plan: Plan) -> bool:
    """Whether the context and the prefill chunk leave most of each memory to the experts."""
    for place in plan.places.keys() - {DISK}:
        flexible = plan.size(Part.KV, place) + plan.size(Part.COMPUTE, place)
        experts = plan.size(Part.EXPERT_CACHE, place) + plan.size(Part.EXPERTS, place)
        squeezed = plan.size(Part.EXPERTS, DISK) > 0 if place == RAM else plan.experts_on_host
        if squeezed and flexible > (flexible + experts) * (_CONTEXT_SHARE / 4 if place == RAM else _CONTEXT_SHARE * 2):
            return False
    return True


def _candidates(shape: ModelShape, machine: Machine, options: EngineOptions) -> Iterator[tuple[_Draft, bool]]:
    """From the most comfortable to the most frugal, each with whether it is a last resort."""
    longest = _longest_context(shape, options)
    contexts = [options.max_context] if options.max_context else sorted({min(c, longest) for c in _CONTEXTS})[::-1]
    every_layer = len(shape.layers) + 1 if machine.gpus else 0
    gpu_prefills = _GPU_PREFILLS if shape.experts else _GPU_PREFILLS[-1:]
    prefills = [options.prefill] if options.prefill else gpu_prefills if machine.gpus else [_CPU_PREFILL]
    for context in contexts:
        for prefill in prefills:
            yield _Draft(shape, machine, options, context, prefill, every_layer), False
    for gpu_layers in range(every_layer, -1, -1):
        prefill = prefills[-1] if gpu_layers else options.prefill or _CPU_PREFILL
        yield _Draft(shape, machine, options, contexts[-1], prefill, gpu_layers), True


def _first_fit(shape: ModelShape, machine: Machine, options: EngineOptions) -> Plan | DoesNotFitError:
    failures = []
    for draft, last_resort in _candidates(shape, machine, options):
        try:
            plan = draft.complete()
        except DoesNotFitError as error:
            failures.append(error)
            if last_resort and draft.places[error.place][Part.EXPERT_CACHE]:
                return error  # a cache size that was asked for is not worth moving layers to the CPU
            continue
        if last_resort or _is_modest(plan):
            return plan
    return min((error for error in failures if error.place == RAM), key=lambda error: error.shortfall)


def make_plan(shape: ModelShape, machine: Machine, options: EngineOptions) -> Plan:
    if options.tensor_split and (shares := len(options.tensor_split.split(","))) != len(machine.gpus):
        raise StrataError(f"--tensor-split has {shares} shares for {len(machine.gpus)} GPUs.\nGive one for each.")
    result = _first_fit(shape, machine, options)
    if isinstance(result, Plan):
        return result
    context = min(options.max_context or _CONTEXTS[-1], shape.trained_context)
    remedies = {
        "--expert-cache auto": replace(options, expert_cache="auto"),
        "--ple-io disk": replace(options, ple_io="disk"),
        "no --ram-budget-gib": replace(options, ram_budget_gib=None),
        "--kv int8": replace(options, kv="int8"),
        **{
            f"--max-context {context >> n}": replace(options, max_context=context >> n)
            for n in range(1, 6)
            if context >> n >= 1024
        },
        "--parallel 1 --spec 0": replace(options, parallel=1, spec=0),
    }
    fitting = (flags for flags, other in remedies.items() if isinstance(_first_fit(shape, machine, other), Plan))
    remedy = next(fitting, None)
    advice = f"It would fit with {remedy}." if remedy else "Close other programs, or choose a smaller quantization."
    raise DoesNotFitError(result.place, result.shortfall, advice)


def describe_plan(plan: Plan) -> list[str]:
    lines = []
    for place, parts in plan.places.items():
        listing = ", ".join(f"{part} {format_size(parts[part])}" for part in Part if part in parts)
        lines.append(f"{place}: {format_size(plan.total(place))} ({listing})")
    settings = f"Context {plan.context:,} tokens, prefill chunk {plan.prefill:,}, {plan.threads} threads"
    if plan.size(Part.EXPERT_CACHE):
        settings += f", --pcie-frac {plan.pcie_frac:g}"
    return [*lines, settings + (", experts in pinned memory" if plan.pinned else "")]
