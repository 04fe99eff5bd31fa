"""Runs a function in a child process, where it can be interrupted and can't take Strata down."""

import functools
import queue
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from strata_cli.base.child import Child, connect_to_parent, leave
from strata_cli.base.errors import EngineError, StrataError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def in_child(purpose: str) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorates a module's function. If the child dies, the error says that it was while doing `purpose`."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            child = Child(__name__)
            try:
                child.channel.send((run, arguments, keywords))  # a function is pickled as its name
                for result in child.channel:
                    if isinstance(result, StrataError):
                        raise result
                    return cast(_Result, result)
                raise EngineError(f"llama.cpp stopped while {purpose}: {child.cause_of_death()}.")
            finally:
                child.kill()

        return run

    return decorate


def _serve() -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent = connect_to_parent(requests.put)
    decorated, arguments, keywords = requests.get()
    try:
        parent.send(decorated.__wrapped__(*arguments, **keywords))
    except StrataError as error:
        parent.send(error)
    leave()


if __name__ == "__main__":
    _serve()
