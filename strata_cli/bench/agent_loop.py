"""A coding agent's tool loop, played from a script so that both sides get the same requests.

The agent reads Python's standard library, a piece at each turn. What the model writes is timed and then set aside.
"""

import json
import random
import sysconfig
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.bench.subjects import Subject
from strata_cli.bench.workloads import Workload
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn

NAME = "agent turn"
DEFAULT_DEPTH = 4096
REPLY_TOKENS = 64
_RESULT_TOKENS = 384
_TURN_TOKENS = 640  # a result, with room for its call and the markup of both


def _tool(name: str, description: str, **types: str) -> Tool:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(types)})


_TOOLS = (
    _tool("read", "Reads one page of a file.", path="string", page="integer"),
    _tool("edit", "Replaces text in a file.", path="string", old="string", new="string"),
)


def _new_opening() -> list[Message]:
    """Each run's is its own, or a server would find the turns of an earlier run in its prefix cache."""
    task = f"Task {random.randrange(10**5, 10**6)}: read this library page by page, and correct any outdated comment."
    return [Message("system", ["You are a coding agent. Use the tools, one call at a time."]), Message("user", [task])]


def context_needed(depth: int, rounds: int) -> int:
    """The history may pass the depth by up to a turn, and each round adds one."""
    return depth + (rounds + 1) * _TURN_TOKENS + REPLY_TOKENS


def _pages(model: ChatModel) -> Iterator[tuple[str, int, str]]:
    """Without end: a file's name, a page's number and its text."""
    library = Path(sysconfig.get_path("stdlib"))
    if not (files := sorted(library.glob("[a-z]*.py"))):
        raise StrataError(f"The agent's workload reads Python's source, and {library} has none.\nLeave out --depth.")
    for file in cycle(files):
        tokens = model.engine.tokenize([file.read_text(encoding="utf-8", errors="replace")], add_bos=False)
        for page in range(len(tokens) // _RESULT_TOKENS):
            start = page * _RESULT_TOKENS
            yield file.name, page + 1, model.engine.detokenize(tokens[start : start + _RESULT_TOKENS])


def _exchanges(model: ChatModel, count: int) -> list[Message]:
    """Calls and their results, in turn."""
    messages = []
    for number, (path, page, text) in enumerate(islice(_pages(model), count)):
        call = ToolCall("read", json.dumps({"path": path, "page": page}), f"call{number:05}")  # Mistral's ids have nine
        messages += [Message("assistant", calls=[call]), Message("tool", [text], call_id=call.id)]
    return messages


class _Loop:
    def __init__(self, model: ChatModel, depth: int, rounds: int) -> None:
        enough = depth // _RESULT_TOKENS + 1
        self._opening = _new_opening()
        self._exchanges = _exchanges(model, enough + rounds)
        self._turns_taken: Counter[Subject] = Counter()

        def tokens_after(exchanges: int) -> int:
            return model.count_tokens(Turn(messages=self._conversation(exchanges), tools=_TOOLS, effort="none"))

        self._history = bisect_left(range(enough), depth, key=tokens_after)
        if tokens_after(enough) < tokens_after(0) + enough * _RESULT_TOKENS // 2:
            raise StrataError(
                f"The chat template of {model.name} drops tools' results, so it can't play an agent.\n"
                "Give another with --chat-template."
            )

    def _conversation(self, exchanges: int) -> list[Message]:
        return [*self._opening, *self._exchanges[: 2 * exchanges]]

    def time_next_turn(self, subject: Subject, seed: int) -> float:
        """A subject's first turn, which is the warm-up, reads the whole history."""
        messages = self._conversation(self._history + self._turns_taken[subject])
        self._turns_taken[subject] += 1
        start = time.perf_counter()
        subject.take_turn(messages, _TOOLS, REPLY_TOKENS, seed)
        return time.perf_counter() - start


def agent_workload(model: ChatModel, depth: int, rounds: int) -> Workload:
    """`model` counts the tokens."""
    run = _Loop(model, depth, rounds).time_next_turn
    return Workload(f"{NAME} at depth {depth}", "s", run, context_needed(depth, rounds))
