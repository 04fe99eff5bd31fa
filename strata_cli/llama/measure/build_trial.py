"""Tries, in a child process, each private detail of llama.cpp that Strata leans on."""

import os

from strata_cli.llama.context import Floats
from strata_cli.llama.devices import find_devices
from strata_cli.llama.library import Library, allocations
from strata_cli.llama.measure.buffers import Measurer
from strata_cli.llama.measure.probe import Probe
from strata_cli.llama.model import Model
from strata_cli.planning.plan import make_plan
from strata_cli.planning.spec import ModelSpec

# In no public header, and not called by a short run. The kernels look for their own when they are loaded.
_PRIVATE_FUNCTIONS = ("ggml_backend_multi_buffer_alloc_buffer",)
_LOGGED_BUFFERS = ("model", "KV", "RS", "compute")


def missing_details(spec: ModelSpec) -> list[str]:
    """`spec` is of a model with attention and a recurrent state. Nothing is allocated."""
    library = Library()
    missing = [f"the function {name}" for name in _PRIVATE_FUNCTIONS if not library.has(name)]
    machine, devices = find_devices(library, None, None)
    with Measurer(spec, library, devices) as measure:
        buffers = measure(make_plan(spec.shape, machine, spec.options), spec.options)
    sizes = {"KV cache": buffers.kv, "recurrent state": buffers.state}  # with no compute buffers, `measure` raises
    unplanned = [name for name, by_layer in sizes.items() if not any(by_layer.values())]
    return missing + [f"a log line with the planned size of the {name}" for name in unplanned]


def run_briefly(spec: ModelSpec) -> tuple[list[Floats], list[str]]:
    """The logits of a prompt and of single tokens, and the details that were missing."""
    os.environ["STRATA_HOME"] = str(spec.folder)  # so that nothing is remembered, or recalled
    model = Model(spec, lambda _: None)
    probe = Probe(model.context, model.tiers, model.vocabulary)
    logged = {name.partition(" ")[2] for name in +allocations}
    missing = [f"a log line with the size of the {name} buffer" for name in _LOGGED_BUFFERS if name not in logged]
    return [probe.read(tokens) for tokens in (48, 1, 1, 1, 1, 4)], missing
