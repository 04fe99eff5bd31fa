"""One-off native work, done in a child process so that it can be interrupted and can't take Strata down."""

import importlib
import queue
from pathlib import Path
from typing import Any

from strata_cli.base.child import Child, connect_to_parent, leave
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.progress import Reporter
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import Plan
from strata_cli.planning.spec import ModelSpec, Provision


def run_isolated(purpose: str, function: str, *arguments: object) -> Any:
    """Calls a function of isolated_calls.py in a child, or `module.function` of another module of this package."""
    child = Child(__name__)
    try:
        child.channel.send((function, arguments))
        for result in child.channel:
            if isinstance(result, StrataError):
                raise result
            return result
        raise EngineError(f"llama.cpp stopped while {purpose}: {child.cause_of_death()}.")
    finally:
        child.kill()


def quantize(source: Path, target: Path, file_type: int, reporter: Reporter) -> None:
    with reporter.task("Quantizing"):
        run_isolated("quantizing", "quantize", source, target, file_type)


def find_machine(rpc: str | None) -> Machine:
    machine: Machine = run_isolated("looking for GPUs", "inspect", rpc).machine
    return machine


def provision_for(spec: ModelSpec) -> Provision:
    """What a start would give the model now, with llama.cpp's own sizes. No weights are read."""
    provision: Provision = run_isolated("sizing the model", "plan_model", spec)
    return provision


def measured_plan(spec: ModelSpec) -> Plan:
    return provision_for(spec).plan


def _serve() -> None:
    requests: queue.SimpleQueue[tuple[str, tuple[object, ...]]] = queue.SimpleQueue()
    parent = connect_to_parent(requests.put)
    function, arguments = requests.get()
    try:
        module, _, name = function.rpartition(".")
        parent.send(
            getattr(importlib.import_module(f"strata_cli.llama.{module or 'isolated_calls'}"), name)(*arguments)
        )
    except StrataError as error:
        parent.send(error)
    leave()


if __name__ == "__main__":
    _serve()
