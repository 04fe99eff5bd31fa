"""What llama.cpp allocates beside the weights, and an estimate of that for when llama.cpp can't be asked."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from strata_cli.base.options import EngineOptions
from strata_cli.planning.layout import MOST_OUTPUTS, RAM, SHORT_BATCH, ExpertEngine, Plan
from strata_cli.planning.shape import Layer, ModelShape

_KV_BYTES = {"f16": 2.0, "int8": 34 / 32, "q4": 18 / 32}
_CELL_PADDING = 256


@dataclass(frozen=True)
class Buffers:
    kv: Mapping[int, int]  # bytes by layer
    state: Mapping[int, int]  # by layer, for all sequences and their snapshots
    compute: Mapping[str, int]  # by place
    head: Mapping[str, int]  # the draft head's cache and compute buffers, by place
    snapshots: int | None  # of each recurrent state, as llama.cpp allows; None if the model has no such state
    rotates_kv: bool = False
    estimated: bool = False


Measure = Callable[[Plan, EngineOptions], Buffers]


def _kv_bytes(layer: Layer, shape: ModelShape, plan: Plan, options: EngineOptions) -> int:
    window = shape.sliding_window * plan.sequences + plan.prefill
    cells = min(plan.context, window) if layer.sliding else plan.context
    return int(-(-cells // _CELL_PADDING) * _CELL_PADDING * layer.kv_values * _KV_BYTES[options.kv])


def estimate_buffers(shape: ModelShape, plan: Plan, options: EngineOptions) -> Buffers:
    logits, mask = MOST_OUTPUTS * shape.vocabulary * 4, plan.prefill * plan.context * 2
    activations = plan.prefill * shape.activation_width * 4
    compute = Counter(dict.fromkeys(plan.layer_places, max(activations, logits) + mask))
    hands_over = plan.experts_on_host and plan.gpu_layers > 0 and plan.expert_engine is not ExpertEngine.STRATA
    if RAM not in plan.layer_places:
        compute[RAM] = mask + plan.prefill * shape.hidden * 8 + (activations if hands_over else 0)
    if hands_over:  # a long batch uploads a layer's experts to the first GPU
        compute[plan.layer_places[-plan.gpu_layers]] += shape.largest_expert_layer
    head = sum(_kv_bytes(layer, shape, plan, options) for layer in shape.draft_layers)
    if shape.draft_layers:
        head += max((activations + mask) * SHORT_BATCH // max(plan.prefill, 4 * SHORT_BATCH), logits)
    copies = plan.sequences * (1 + plan.snapshots)
    return Buffers(
        kv={index: _kv_bytes(layer, shape, plan, options) for index, layer in enumerate(shape.layers)},
        state={index: layer.state_bytes * copies for index, layer in enumerate(shape.layers)},
        compute=compute,
        head={plan.layer_places[-1]: head},
        snapshots=plan.snapshots if shape.recurrent else None,
        estimated=True,
    )
