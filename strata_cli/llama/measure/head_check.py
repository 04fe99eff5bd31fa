"""Tries a draft head without its weights, so that one that llama.cpp can't run is skipped and not fatal."""

from contextlib import ExitStack
from dataclasses import replace

from strata_cli.base.errors import EngineError, StrataError
from strata_cli.llama.library import Library, llama
from strata_cli.llama.measure.buffers import recorded_log, simulated_context, simulated_model, simulated_weights
from strata_cli.llama.parameters import context_parameters, head_parameters
from strata_cli.llama.parent.isolated import run_isolated
from strata_cli.planning.plan import MOST_OUTPUTS, Plan
from strata_cli.planning.spec import ModelSpec

_ANOTHER_MODEL = "it was made for another model"
_SMALLEST = Plan(
    context=256,
    prefill=MOST_OUTPUTS,
    threads=1,
    sequences=1,
    snapshots=0,
    gpu_layers=0,
    gpus=(),
    split=(),
    homes=(),
    experts_on_host=True,
    head_experts_on_host=True,
    in_stream=False,
)


def _interface(model: int) -> tuple[int, int]:
    return llama.llama_model_n_embd_out(model), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))


def head_problem(spec: ModelSpec) -> str:
    Library()
    spec = replace(spec, options=replace(spec.options, kv="f16"))
    try:
        with ExitStack() as undo:
            target = simulated_model(simulated_weights(spec.without_head("")), undo)
            with recorded_log() as log:
                head = simulated_model(simulated_weights(spec, separate_head=spec.draft is not None), undo)
            if any("unused tensor" in line and ".nextn.eh_proj." in line for line in log):
                return "llama.cpp has no graph for this architecture's"
            if _interface(head) != _interface(target):
                return _ANOTHER_MODEL
            context = simulated_context(target, context_parameters(spec, _SMALLEST), undo)
            simulated_context(head, head_parameters(spec, _SMALLEST, context), undo)
    except EngineError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return ""


def _problem_in_a_child(spec: ModelSpec) -> str:
    try:
        return str(run_isolated("trying it", "measure.head_check.head_problem", spec))
    except EngineError as error:
        return str(error).rstrip(".")


def with_usable_head(spec: ModelSpec) -> ModelSpec:
    """The same, or without its head and with the reason."""
    if not spec.shape.draft_layers:
        return spec
    # Most architectures' graphs abort on a head of several layers. A child costs half a second, so only those get one.
    problem = (_problem_in_a_child if len(spec.shape.draft_layers) > 1 else head_problem)(spec)
    if problem == _ANOTHER_MODEL and spec.options.mtp:
        raise StrataError(f"{spec.draft} was made for another model.\nPass this model's MTP head, or leave out --mtp.")
    name = spec.draft.name if spec.draft else "the model's MTP head"
    return spec.without_head(f"{name} can't be run: {problem}") if problem else spec
