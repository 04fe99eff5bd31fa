"""Chooses the plan: what goes in VRAM, in RAM and on disk. `make_plan` is pure, given a pure `measure`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, product

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.planning.buffers import Measure, estimate_buffers
from strata_cli.planning.layout import (
    DISK,
    GIB,
    MIB,
    MOST_OUTPUTS,
    RAM,
    SHORT_BATCH,
    DoesNotFitError,
    ExpertEngine,
    Part,
    Plan,
)
from strata_cli.planning.machine import Machine
from strata_cli.planning.placement import CacheTooLargeError, PlanInputs, place
from strata_cli.planning.shape import ModelShape
from strata_cli.planning.speed import typical_token_seconds
from strata_cli.planning.summary import describe_plan

__all__ = [
    "DISK", "GIB", "MIB", "MOST_OUTPUTS", "RAM", "SHORT_BATCH",
    "DoesNotFitError", "ExpertEngine", "Part", "Plan", "describe_plan", "make_plan",
]  # fmt: skip

_CONTEXTS = (65_536, 32_768, 16_384, 8192)
_GPU_PREFILLS = (8192, 4096, 2048)  # every chunk uploads nearly every expert, so they are as large as VRAM allows
_CPU_PREFILL = 512
_SEQUENCES = (4, 2, 1)
_SNAPSHOTS = 3  # each draft token costs a snapshot of the recurrent state

# The most that a default may take of the memory that it shares with experts that don't all fit there.
_CONTEXT_SHARE_OF_VRAM, _CONTEXT_SHARE_OF_RAM = 1 / 2, 1 / 16
_STATE_SHARE = 0.15
_COMPUTE_SHARE_OF_CACHE = 2 / 3  # the most of the expert cache that a long batch may empty

# The most that a projector in VRAM may slow every token. In RAM it makes each picture take seconds instead.
_PROJECTOR_SLOWDOWN = 1.05
_HEAD_COSTS_TOO_MUCH = "it would take more memory from the model than drafting makes up for. --spec 3 keeps it"
_HEAD_DOES_NOT_FIT = "there is no room for it beside the model. Close other programs, or lower --max-context"


def _split(inputs: PlanInputs) -> tuple[float, ...]:
    asked = inputs.options.tensor_split
    shares = list(map(float, asked.split(",") if asked else inputs.room.values()))
    return tuple(share / (sum(shares) or 1) for share in shares)


def _layer_place(inputs: PlanInputs, gpu_layers: int, index: int) -> str:
    """Where llama.cpp will put a layer. It counts the layers declared for an MTP head, even if they aren't loaded."""
    layers, hidden, split = len(inputs.shape.layers), inputs.shape.nextn_layers, _split(inputs)
    first = layers + 1 - gpu_layers
    if index < first:
        return RAM
    position = index + hidden if index == layers else index  # the output comes after the head's layers
    share = (position - first) / (gpu_layers + hidden)
    return inputs.machine.gpus[min(bisect_right(list(accumulate(split)), share), len(split) - 1)].name


def _arrangements(inputs: PlanInputs, context: int, prefill: int, gpu_layers: int) -> Iterator[Plan]:
    """The ways to keep the experts, fastest first."""
    shape, options = inputs.shape, inputs.options
    layer_places = tuple(_layer_place(inputs, gpu_layers, index) for index in range(len(shape.layers) + 1))
    expert_places = {layer_places[index] for index, layer in enumerate(shape.layers) if layer.expert_bytes}
    candidate = Plan(
        context=context,
        prefill=min(prefill, max(context, MOST_OUTPUTS)),
        threads=options.threads or inputs.machine.cores,
        sequences=options.parallel or _SEQUENCES[0],
        snapshots=_SNAPSHOTS if options.spec is None else options.spec,
        gpu_layers=gpu_layers,
        gpus=tuple(inputs.room),
        split=_split(inputs),
        layer_places=layer_places,
        experts_on_host=False,
        head_experts_on_host=False,
        expert_engine=None,
    )
    forced = options.expert_cache != "auto" or options.ram_budget_gib is not None or options.expert_engine == "strata"
    gpus_take_layers = inputs.machine.gpus_take(max(layer.largest_expert_tensor for layer in shape.layers))
    if not expert_places or (gpus_take_layers and not forced and RAM not in expert_places):
        yield candidate
    if not expert_places:
        return
    on_host = replace(candidate, experts_on_host=True, head_experts_on_host=inputs.head_experts_on_host)
    if not (inputs.may_cache and expert_places - {RAM}):
        yield on_host
        return
    if inputs.engine is ExpertEngine.STRATA:
        yield replace(on_host, expert_engine=ExpertEngine.STRATA)
    yield replace(on_host, expert_engine=ExpertEngine.LLAMA)


def _crowds_the_cache(result: Plan | DoesNotFitError, shape: ModelShape) -> bool:
    if isinstance(result, DoesNotFitError):
        return result.place != RAM
    state = result.size(Part.STATE) - result.size(Part.STATE, RAM)
    cached = result.size(Part.EXPERT_CACHE) + shape.expert_bytes_of(result.whole_layers)
    return cached < shape.expert_bytes * 0.99 and state > (state + cached) * _STATE_SHARE


def _with_sequences(inputs: PlanInputs, candidate: Plan) -> Plan | DoesNotFitError:
    """llama.cpp keeps a state and its snapshots for every sequence, idle or not, so a small card gets fewer."""
    options, result = inputs.options, place(inputs, candidate)
    if options.parallel or options.expert_cache != "auto" or not (candidate.experts_on_host and inputs.may_cache):
        return result
    for sequences in _SEQUENCES[1:] if inputs.shape.recurrent else ():
        if _crowds_the_cache(result, inputs.shape):
            result = place(inputs, replace(candidate, sequences=sequences))
    return result


def _try(inputs: PlanInputs, context: int, prefill: int, gpu_layers: int) -> Plan | DoesNotFitError:
    """The first arrangement that fits, or else an error: one about RAM if any arrangement fitted the GPUs."""
    failures = []
    for candidate in _arrangements(inputs, context, prefill, gpu_layers):
        if isinstance(result := _with_sequences(inputs, candidate), Plan):
            return result
        failures.append(result)
    return min(failures, key=lambda error: (error.place != RAM, type(error) is DoesNotFitError, error.shortfall))


def _is_modest(plan: Plan) -> bool:
    """Whether the context and the prefill chunk leave most of each memory to the experts."""
    for name in plan.places.keys() - {DISK}:
        flexible = plan.size(Part.KV, name) + plan.size(Part.COMPUTE, name)
        experts = plan.size(Part.EXPERT_CACHE, name) + plan.size(Part.EXPERTS, name)
        squeezed = plan.size(Part.EXPERTS, DISK) > 0 if name == RAM else plan.experts_on_host
        share = _CONTEXT_SHARE_OF_RAM if name == RAM else _CONTEXT_SHARE_OF_VRAM
        empties_the_cache = plan.cache_in_compute.get(name, 0) > experts * _COMPUTE_SHARE_OF_CACHE
        if squeezed and (flexible > (flexible + experts) * share or empties_the_cache):
            return False
    return True


def _contexts(shape: ModelShape, options: EngineOptions) -> list[int]:
    longest = shape.longest_context(options.rope_scale)
    if options.max_context and options.max_context > longest:
        raise StrataError(
            f"--max-context {options.max_context:,} is past the {longest:,} tokens that this model can take.\n"
            f"Lower it, or add --rope-scale {-(-options.max_context // shape.trained_context)}."
        )
    return [options.max_context] if options.max_context else sorted({min(c, longest) for c in _CONTEXTS})[::-1]


def _prefills(inputs: PlanInputs, *, on_gpu: bool) -> list[int]:
    """Largest first. Unless it is asked for, none is too small for a picture."""
    if inputs.options.prefill:
        return [inputs.options.prefill]
    gpu_prefills = _GPU_PREFILLS if inputs.shape.experts else _GPU_PREFILLS[-1:]
    usual = gpu_prefills if on_gpu else (_CPU_PREFILL,)
    return sorted({max(prefill, inputs.shape.picture_batch) for prefill in usual}, reverse=True)


def _gpus_take_batch(inputs: PlanInputs, context: int, prefill: int) -> bool:
    """Whether a long batch's attention mask and its experts' outputs are small enough to stay on the GPUs."""
    bytes_per_token = max(2 * context, 4 * inputs.shape.experts_used * inputs.shape.hidden)
    return inputs.machine.gpus_take(min(prefill, context) * bytes_per_token)


def _last_resort(inputs: PlanInputs, context: int, every_layer: int) -> Plan | DoesNotFitError:
    """Moves layers to the CPU until the rest fit the GPUs, but never just to make room for --expert-cache."""

    @cache
    def without(layers: int) -> Plan | DoesNotFitError:
        gpu_layers = every_layer - layers
        return _try(inputs, context, _prefills(inputs, on_gpu=gpu_layers > 0)[-1], gpu_layers)

    def suits_the_gpus(layers: int) -> bool:
        result = without(layers)
        return isinstance(result, Plan | CacheTooLargeError) or result.place == RAM

    best = without(0 if suits_the_gpus(0) else bisect_left(range(every_layer), True, key=suits_the_gpus))
    if isinstance(best, Plan | CacheTooLargeError):
        return best
    on_cpu = without(every_layer)
    return on_cpu if isinstance(on_cpu, Plan) or on_cpu.shortfall < best.shortfall else best


def _first_fit(inputs: PlanInputs) -> Plan | DoesNotFitError:
    """Tries the largest context and prefill chunk first, then smaller ones, then fewer layers on the GPUs."""
    shape, options, has_gpus = inputs.shape, inputs.options, bool(inputs.machine.gpus)
    contexts, every_layer = _contexts(shape, options), len(shape.layers) + 1 if has_gpus else 0
    for context, prefill in product(contexts, _prefills(inputs, on_gpu=has_gpus)):
        if not (options.prefill or _gpus_take_batch(inputs, context, prefill)):
            continue
        result = _try(inputs, context, prefill, every_layer)
        if isinstance(result, Plan) and _is_modest(result):
            return result
    return _last_resort(inputs, contexts[-1], every_layer)


def _solve(inputs: PlanInputs) -> Plan | DoesNotFitError:
    result = _first_fit(inputs)
    if isinstance(result, Plan) or not (inputs.head_experts_on_host and inputs.machine.gpus):
        return result
    other = _first_fit(replace(inputs, head_experts_on_host=False))  # RAM may be shorter than VRAM
    return other if isinstance(other, Plan) else result


def _seconds(inputs: PlanInputs, plan: Plan) -> float:
    return typical_token_seconds(inputs.shape, plan, inputs.machine)


def _keeping_context(inputs: PlanInputs, plan: Plan) -> PlanInputs:
    """For a rival to the plan, which must not spend the room that it gains on a longer context."""
    return replace(inputs, options=replace(inputs.options, max_context=plan.context))


def _wants_more_vram(plan: Plan) -> bool:
    return bool(plan.gpus) and (plan.experts_on_host or RAM in plan.layer_places)


def _weigh_projector(inputs: PlanInputs, plan: Plan) -> Plan:
    """Moves the projector to RAM if the model makes better use of its VRAM."""
    is_on_gpu = plan.size(Part.PROJECTOR) > plan.size(Part.PROJECTOR, RAM)
    if not (is_on_gpu and _wants_more_vram(plan)):
        return plan
    moved = _solve(replace(_keeping_context(inputs, plan), projector_in_ram=True))
    if isinstance(moved, Plan) and _seconds(inputs, plan) > _seconds(inputs, moved) * _PROJECTOR_SLOWDOWN:
        return moved
    return plan


def _without_head(inputs: PlanInputs, reason: str) -> Plan | None:
    """None if that doesn't fit, or if there is no head that Strata may leave out."""
    is_asked_for = inputs.options.mtp is not None or inputs.options.spec is not None
    if is_asked_for or not inputs.shape.draft_layers:
        return None
    inputs = replace(inputs, shape=inputs.shape.without_head())
    result = _solve(inputs)
    return replace(_weigh_projector(inputs, result), head_problem=reason) if isinstance(result, Plan) else None


def _weigh_companions(inputs: PlanInputs, plan: Plan) -> Plan:
    """Moves the projector to RAM, and leaves the draft head out, where the model makes better use of their room."""
    plan = _weigh_projector(inputs, plan)
    if not (plan.size(Part.DRAFT_HEAD) and _wants_more_vram(plan)):
        return plan
    headless = _without_head(_keeping_context(inputs, plan), _HEAD_COSTS_TOO_MUCH)
    return headless if headless and _seconds(inputs, headless) < _seconds(inputs, plan) else plan


def _advice(inputs: PlanInputs) -> str:
    options = inputs.options
    context = min(options.max_context or _CONTEXTS[-1], inputs.shape.longest_context(options.rope_scale))
    shorter = (context >> n for n in range(1, 6) if context >> n >= 1024)
    remedies = {
        "--expert-cache auto": replace(options, expert_cache="auto"),
        "--ple-io disk": replace(options, ple_io="disk"),
        "no --ram-budget-gib": replace(options, ram_budget_gib=None),
        "--kv int8": replace(options, kv="int8"),
        **{f"--max-context {tokens}": replace(options, max_context=tokens) for tokens in shorter},
        "--parallel 1 --spec 0": replace(options, parallel=1, spec=0),
    }
    for flags, other in remedies.items():
        try:
            if isinstance(_solve(replace(inputs, options=other)), Plan):
                return f"It would fit with {flags}."
        except StrataError:  # llama.cpp refuses this remedy for this model
            continue
    return "Close other programs, or choose a smaller quantization."


def _default_engine(machine: Machine, options: EngineOptions) -> ExpertEngine:
    is_wanted = options.backend == "strata" and options.expert_engine != "llama"
    can_run = all(gpu.runs_strata_engine for gpu in machine.gpus)
    return ExpertEngine.STRATA if is_wanted and can_run else ExpertEngine.LLAMA


def make_plan(
    shape: ModelShape,
    machine: Machine,
    options: EngineOptions,
    measure: Measure | None = None,
    engine: ExpertEngine | None = None,
) -> Plan:
    """Without `measure` it is an estimate. `engine` is the one to prefer, if a calibration has decided."""
    if options.tensor_split and (shares := len(options.tensor_split.split(","))) != len(machine.gpus):
        raise StrataError(f"--tensor-split has {shares} shares for {len(machine.gpus)} GPUs.\nGive one for each.")
    engine = engine or _default_engine(machine, options)
    measure = measure or partial(estimate_buffers, shape)
    inputs = PlanInputs(shape, machine, options, measure, engine, head_experts_on_host=shape.draft_expert_bytes > 0)
    result = _solve(inputs)
    if isinstance(result, Plan):
        return _weigh_companions(inputs, result)
    if headless := _without_head(inputs, _HEAD_DOES_NOT_FIT):
        return headless
    raise DoesNotFitError(result.place, result.shortfall, _advice(inputs))
