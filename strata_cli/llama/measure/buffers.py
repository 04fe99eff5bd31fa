"""Asks llama.cpp how large a plan's buffers would be, by making its contexts with `no_alloc`.

The sizes are read from its log, since the function that returns them is C++.
"""

import ctypes
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from strata_cli.base.errors import EngineError
from strata_cli.base.options import EngineOptions
from strata_cli.llama.context import new_context
from strata_cli.llama.library import Library, llama, on_log
from strata_cli.llama.parameters import Weights, context_parameters, head_parameters
from strata_cli.packs.header import read_header
from strata_cli.planning.buffers import Buffers
from strata_cli.planning.plan import MIB, RAM, ExpertEngine, Plan
from strata_cli.planning.spec import ModelSpec

_ERROR_LEVEL = 4
_LAYER = re.compile(r"(llama_\w+)[:,] layer +(\d+): dev = ")
_MEMORY = re.compile(r"(llama_\w+):(?: .*,)? size = +([0-9.]+) MiB")
_COMPRESSOR = re.compile(r"llama_\w+_comp_state: .* state = (\d+) x (\d+), streams = (\d+), rs_seq = (\d+)")
_COMPUTE = re.compile(r"sched_reserve: +(\S+) compute buffer size = +([0-9.]+) MiB")
_NODES_TO_ROTATE = 12  # for each attention layer: four products, each between two reshapes
_LEAVES_TO_ATTEND = 4  # for each attention layer: the keys, the values and a rotation for each
_INPUTS = 32  # more than a graph has


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Collects llama.cpp's log lines. Errors also go to the usual handler."""
    lines: list[str] = []

    @llama.llama_log_callback  # type: ignore[untyped-decorator]
    def record(level: int, text: bytes, data: object) -> None:
        lines.append(text.decode(errors="replace"))
        if level == _ERROR_LEVEL:
            on_log(level, text, data)

    llama.llama_log_set(record, None)
    try:
        yield lines
    finally:
        llama.llama_log_set(on_log, None)


def simulated_weights(spec: ModelSpec, *, separate_head: bool = False) -> Weights:
    header = read_header(spec.draft) if separate_head and spec.draft else spec.shards.header
    weights = Weights(spec, separate_head=separate_head)
    weights.simulate(header)
    return weights


def simulated_model(weights: Weights, undo: ExitStack) -> int:
    model = weights.load()
    undo.callback(lambda _: llama.llama_model_free(model), weights)
    return model


def simulated_context(model: int, parameters: Any, undo: ExitStack) -> int:
    context = new_context(model, parameters)
    undo.callback(llama.llama_free, context)
    return context


def _memory_by_layer(log: Sequence[str]) -> tuple[Counter[int], Counter[int]]:
    """The KV cache and the recurrent state. Each of a model's caches lists its layers, and then gives its size."""
    kv: Counter[int] = Counter()
    state: Counter[int] = Counter()
    layers: list[int] = []
    for line in log:
        if match := _LAYER.match(line):
            layers.append(int(match[2]))
        elif match := _COMPRESSOR.match(line):  # DeepSeek V4's, whose own total is 0 when nothing is allocated
            rows, width, sequences, snapshots = map(int, match.groups())
            state.update(dict.fromkeys(layers, 2 * 4 * rows * width * sequences * (1 + snapshots)))  # values and scores
            layers = []
        elif match := _MEMORY.match(line):
            for layer in layers:
                (kv if match[1] == "llama_kv_cache" else state)[layer] += int(float(match[2]) * MIB / len(layers))
            layers = []
    return kv, state


def _compute_by_place(log: Sequence[str], layer_places: Sequence[str]) -> Counter[str]:
    """Backends that share a buffer type share the buffer, though each reports it."""
    by_type = {match[1]: int(float(match[2]) * MIB) for match in filter(None, map(_COMPUTE.match, log))}
    if not by_type:
        raise EngineError(
            'This build of llama.cpp logs no "compute buffer size", so Strata can\'t plan its memory.\n'
            "Run the set-up script with STRATA_WHEELS=none, which builds llama.cpp here."
        )
    sizes: Counter[str] = Counter()
    for buffer_type, size in by_type.items():
        name = buffer_type.partition("[")[0]  # an RPC device's also names its address
        sizes[name if name in layer_places else RAM] += size
    return sizes


def _has_room_to_rotate(log: Sequence[str], attention_layers: int, weights: int) -> bool:
    """llama.cpp sizes a graph by the count of weights, and aborts if rotating a quantized cache overruns it.

    The nodes must fit that size, and the nodes and leaves together must fit the next power of two.
    """
    text = "".join(log)
    allowed, used = re.search(r"max_nodes = (\d+)", text), re.search(r"graph.*: nodes = (\d+)(?: / (\d+))?", text)
    if not (allowed and used):
        return False
    nodes = max(map(int, used.groups("0"))) + _NODES_TO_ROTATE * attention_layers + _INPUTS
    leaves = weights + _LEAVES_TO_ATTEND * attention_layers
    return nodes <= int(allowed[1]) and nodes + leaves <= 1 << (int(allowed[1]) - _INPUTS).bit_length()


class Measurer:
    """A `Measure` for `make_plan`."""

    def __init__(self, spec: ModelSpec, library: Library, devices: Sequence[ctypes.c_void_p]) -> None:
        self._spec, self._devices = spec, devices
        self._host_type: int = library.call("ggml_backend_cpu_buffer_type", ctypes.c_void_p)
        self._device_types: dict[str, int] = {
            library.call("ggml_backend_dev_name", ctypes.c_char_p, device).decode(): library.call(
                "ggml_backend_dev_buffer_type", ctypes.c_void_p, device
            )
            for device in devices
        }
        self._models: dict[object, int] = {}
        self._measured: dict[str, Buffers] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _expert_type(self, plan: Plan, layer: int) -> int:
        """To ggml's scheduler, experts that run in a GPU's stream look as if they were on that GPU."""
        place = plan.place_of(layer)
        looks_on_gpu = plan.expert_engine is ExpertEngine.STRATA and place != RAM
        return self._device_types[place] if looks_on_gpu else self._host_type

    def _model(self, plan: Plan, *, separate_head: bool = False) -> int:
        key = (separate_head, plan.layer_places, plan.experts_on_host, plan.head_experts_on_host, plan.expert_engine)
        if key not in self._models:
            weights = simulated_weights(self._spec, separate_head=separate_head)
            weights.place(plan, self._devices, lambda layer: self._expert_type(plan, layer))
            with recorded_log():
                self._models[key] = simulated_model(weights, self._undo)
        return self._models[key]

    def _head(self, spec: ModelSpec, plan: Plan, target: int, undo: ExitStack) -> Counter[str]:
        model = self._model(plan, separate_head=spec.draft is not None)
        with recorded_log() as log:
            simulated_context(model, head_parameters(spec, plan, target), undo)
        sizes = _compute_by_place(log, plan.layer_places)
        sizes[plan.layer_places[-1]] += sum(memory.total() for memory in _memory_by_layer(log))
        sizes[RAM] += plan.prefill * llama.llama_model_n_embd_out(model) * 4  # the hidden states that it is fed
        return sizes

    def _measure(self, spec: ModelSpec, plan: Plan) -> Buffers:
        model = self._model(plan)
        with ExitStack() as undo:
            with recorded_log() as log:
                context = simulated_context(model, context_parameters(spec, plan), undo)
            kv, state = _memory_by_layer(log)
            is_recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
            return Buffers(
                kv=kv,
                state=state,
                compute=_compute_by_place(log, plan.layer_places),
                head=self._head(spec, plan, context, undo) if spec.shape.draft_layers else {},
                snapshots=llama.llama_n_rs_seq(context) if is_recurrent else None,
                rotates_kv=_has_room_to_rotate(log, len(kv), len(spec.shards.tensors)),
            )

    def __call__(self, plan: Plan, options: EngineOptions) -> Buffers:
        key = repr((plan, options.kv))
        if key not in self._measured:
            spec = replace(self._spec, options=options)
            buffers = self._measure(spec, plan)
            if buffers.rotates_kv and options.kv != "f16":
                buffers = replace(self._measure(spec, replace(plan, rotates_kv=True)), rotates_kv=True)
            self._measured[key] = buffers
        return self._measured[key]
