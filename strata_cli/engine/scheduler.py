"""Continuous batching. A sequence has tokens computed and tokens wanted, and each step spends a budget on the gaps.

Numbers in and numbers out: nothing here touches a model.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, Protocol, TypeVar

from strata_cli.engine.kv.store import PrefixCache, Track, common_prefix
from strata_cli.engine.types.request import Request

LEAST_SHARED_PREFILL = 32
_SHARED_PREFILL_SECONDS = 0.25  # how long a prompt may hold up other streams, per step
_HEADROOM = 64  # tokens that each running sequence should be able to grow by, before another is let in
_WORTH_WAITING_FOR = 32  # prompt tokens that another sequence is about to compute


class Schedulable(Protocol):
    request: Request
    tokens: list[int]  # the prompt and the reply so far
    scored: int  # prompt tokens that need no score, or have it
    finished: bool

    @property
    def tokens_left(self) -> int: ...
    def start(self, cached: int) -> None: ...


S = TypeVar("S", bound=Schedulable)


@dataclass(frozen=True)
class Limits:
    slots: int
    prefill: int  # prompt tokens in a step
    outputs: int  # rows of logits in a step
    least_shared_prefill: int = LEAST_SHARED_PREFILL  # prompt tokens in a step that others wait for


@dataclass(eq=False)
class Task(Generic[S]):
    sequence: S
    prefix: Track
    stops: list[int] = field(default_factory=list)  # where a step must end, for a checkpoint

    @property
    def computed(self) -> int:
        return len(self.prefix.tokens)

    @property
    def gap(self) -> int:
        return len(self.sequence.tokens) - self.computed

    @property
    def at_picture(self) -> bool:
        return self.sequence.tokens[self.computed] < 0

    @property
    def tile(self) -> list[int]:
        tokens = self.sequence.tokens[self.computed :]
        return list(takewhile(tokens[0].__eq__, tokens))


@dataclass(frozen=True)
class Work(Generic[S]):
    task: Task[S]
    tokens: list[int]
    outputs: int  # logits are wanted for this many of the last tokens


def _first_output(sequence: Schedulable) -> int:
    """The last token is always run, for its logits, and so is each one whose successor needs a score."""
    needs_scores = sequence.scored < len(sequence.request.prompt)
    return max(0, sequence.scored - 1) if needs_scores else len(sequence.tokens) - 1


def _next_chunk(task: Task[S], most: int, most_outputs: int) -> Work[S]:
    sequence, start = task.sequence, task.computed
    first_output = max(start, _first_output(sequence))
    end = min(start + most, first_output + most_outputs, *(stop for stop in task.stops if stop > start))
    tokens = sequence.tokens[start:end]
    if sequence.request.pictures:
        tokens = list(takewhile(lambda token: token >= 0, tokens))
    return Work(task, tokens, max(0, start + len(tokens) - first_output))


class Scheduler(Generic[S]):
    def __init__(self, store: PrefixCache, limits: Limits) -> None:
        self.store, self._limits = store, limits
        self._shared_prefill = 2 * LEAST_SHARED_PREFILL
        self.waiting: deque[S] = deque()
        self.running: list[Task[S]] = []  # oldest first

    def retire(self) -> list[S]:
        """Takes out the sequences that have finished."""
        finished = [task.sequence for task in self.running if task.sequence.finished]
        for task in [task for task in self.running if task.sequence.finished]:
            self._release(task)
        finished += [sequence for sequence in self.waiting if sequence.finished]
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)
        return finished

    def _release(self, task: Task[S]) -> None:
        self.running.remove(task)
        self.store.release(task.prefix)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self._limits.slots and self._may_start(self.waiting[0]):
            sequence = self.waiting.popleft()
            prefix = self.store.acquire(sequence.tokens[: _first_output(sequence)])
            sequence.start(len(prefix.tokens))
            self.running.append(Task(sequence, prefix, self._stops(sequence)))

    def _may_start(self, sequence: S) -> bool:
        wanted = sum(len(each.sequence.tokens) + min(_HEADROOM, each.sequence.tokens_left) for each in self.running)
        if self.running and wanted + len(sequence.tokens) > self.store.capacity:
            return False
        return sequence.request.score_prompt or not any(
            each.gap > _WORTH_WAITING_FOR
            and common_prefix(each.sequence.tokens, sequence.tokens) > each.computed + _WORTH_WAITING_FOR
            for each in self.running
        )

    def _stops(self, sequence: S) -> list[int]:
        """After the system prompt, and at the last two turns; or just before the end of a raw prompt."""
        if self.store.rewinds:
            return []
        prompt, turn_token = sequence.request.prompt, sequence.request.turn_token
        turns = [index for index, token in enumerate(prompt) if token == turn_token and index > 1]
        return sorted({*turns[:1], *turns[-2:]} if turns else {len(prompt) - 1})

    def make_room(self, cells: int, task: Task[S]) -> bool:
        """Preempts younger sequences, and at last this one. The oldest always fits, so all finish in the end."""
        while not self.store.make_room(cells):
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.appendleft(youngest.sequence)
            if youngest is task:
                return False
        return True

    def next_picture(self) -> Task[S] | None:
        return next((task for task in self.running if task.at_picture), None)

    def schedule(self) -> list[Work[S]]:
        decoding = sum(task.gap == 1 for task in self.running)
        batch = max(self._limits.prefill, self._limits.outputs) - decoding
        prefill = min(batch, self._limits.prefill, self._shared_prefill if decoding else batch)
        spare_outputs = self._limits.outputs - len(self.running)  # one is kept for each sequence
        works: list[Work[S]] = []
        cells = 0
        for task in list(self.running):
            if task not in self.running or (task.gap > 1 and prefill <= 0):
                continue
            work = _next_chunk(task, prefill if task.gap > 1 else 1, spare_outputs + 1)
            if not self.make_room(cells + len(work.tokens), task):
                break
            works.append(work)
            cells += len(work.tokens)
            prefill -= len(work.tokens) * (task.gap > 1)
            spare_outputs -= max(0, work.outputs - 1)
        return works

    def room_for_drafts(self, works: list[Work[S]]) -> int:
        """For each sequence. There is none while a prompt is being read, and no draft preempts anything."""
        if any(work.task.gap > 1 for work in works):
            return 0
        cells = self.store.capacity - sum(task.computed for task in self.running) - len(works)
        return min(self._limits.outputs - len(self.running), cells) // len(works)

    def commit(self, task: Task[S], tokens: list[int], kept: int, positions: int | None = None) -> None:
        """`tokens` have been computed, and the first `kept` of them stay. A picture's may take fewer `positions`."""
        task.prefix.tokens += tokens
        if positions is not None:
            task.prefix.gaps[task.computed] = len(tokens) - positions
        if kept < len(tokens):
            self.store.roll_back(task.prefix, task.computed - len(tokens) + kept)
        if task.computed in task.stops:
            self.store.checkpoint(task.prefix)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_SHARED_PREFILL:
            fitting = int(tokens / seconds * _SHARED_PREFILL_SECONDS)
            self._shared_prefill = max(self._limits.least_shared_prefill, LEAST_SHARED_PREFILL, fitting)
