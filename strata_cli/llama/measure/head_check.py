"""Tries a draft head without its weights, so that one that llama.cpp can't run is skipped and not fatal."""

from contextlib import ExitStack
from dataclasses import replace

from strata_cli.base.errors import EngineError, StrataError
from strata_cli.llama.library import Library, llama
from strata_cli.llama.measure.buffers import recorded_log, simulated_context, simulated_model, simulated_weights
from strata_cli.llama.parameters import context_parameters, head_parameters
from strata_cli.llama.parent.in_child import in_child
from strata_cli.planning.plan import MOST_OUTPUTS, Plan
from strata_cli.planning.spec import ModelSpec

_SMALLEST = Plan(
    context=256,
    prefill=MOST_OUTPUTS,
    threads=1,
    sequences=1,
    snapshots=0,
    gpu_layers=0,
    gpus=(),
    split=(),
    layer_places=(),
    experts_on_host=True,
    head_experts_on_host=True,
    expert_engine=None,
)


def _interface(model: int) -> tuple[int, int]:
    return llama.llama_model_n_embd_out(model), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))


class _MismatchedHeadError(EngineError):
    """The head doesn't fit the model's hidden states or its vocabulary."""


def _try_head(spec: ModelSpec) -> None:
    """Raises EngineError if it can't be run."""
    Library()
    spec = replace(spec, options=replace(spec.options, kv="f16"))
    with ExitStack() as undo:
        target = simulated_model(simulated_weights(spec.without_head("")), undo)
        with recorded_log() as log:
            head = simulated_model(simulated_weights(spec, separate_head=spec.draft is not None), undo)
        if any("unused tensor" in line and ".nextn.eh_proj." in line for line in log):
            raise EngineError("llama.cpp has no graph for this architecture's head")
        if _interface(head) != _interface(target):
            raise _MismatchedHeadError("it was made for another model")
        context = simulated_context(target, context_parameters(spec, _SMALLEST), undo)
        simulated_context(head, head_parameters(spec, _SMALLEST, context), undo)


@in_child("trying it")
def _try_head_in_child(spec: ModelSpec) -> None:
    _try_head(spec)


def with_usable_head(spec: ModelSpec) -> ModelSpec:
    """The spec unchanged if llama.cpp can run its draft head. Otherwise without the head, and with the reason."""
    if not spec.shape.draft_layers:
        return spec
    # Most architectures' graphs abort on a head of several layers. A child costs half a second, so only those get one.
    try_head = _try_head_in_child if len(spec.shape.draft_layers) > 1 else _try_head
    try:
        try_head(spec)
    except EngineError as error:
        if isinstance(error, _MismatchedHeadError) and spec.options.mtp:
            advice = "Pass this model's MTP head, or leave out --mtp."
            raise StrataError(f"{spec.draft} was made for another model.\n{advice}") from None
        name = spec.draft.name if spec.draft else "the model's MTP head"
        cause = str(error).partition("\n")[0].rstrip(".")
        return spec.without_head(f"{name} can't be run: {cause}")
    return spec
