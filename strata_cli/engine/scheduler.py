"""Continuous batching. A sequence has tokens computed and tokens wanted, and each step spends a budget on the gaps."""

import time
from collections import deque
from dataclasses import dataclass, field

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.engine.prefix_cache import PrefixCache, Track, common_prefix
from strata_cli.engine.sequence import Sequence
from strata_cli.engine.speculative.lookup import PromptLookup
from strata_cli.engine.speculative.policy import DraftPolicy, Guess, head_guesses
from strata_cli.engine.types.events import Event, FinishReason, Progress
from strata_cli.llama.context import Chunk
from strata_cli.llama.expert_tiers import ExpertReadError
from strata_cli.llama.model import Model
from strata_cli.planning.plan import MOST_OUTPUTS, Part

_SHARED_PREFILL_SECONDS = 0.25  # how long a prompt may hold up other streams, per step
_LEAST_SHARED_PREFILL = 32
_HEADROOM = 64  # tokens that each running sequence should be able to grow by, before another is let in
_WORTH_WAITING_FOR = 32  # prompt tokens that another sequence is about to compute
_LONGEST_HEAD_REST = 16  # steps


@dataclass(eq=False)
class _Running:
    sequence: Sequence
    track: Track
    lookup: PromptLookup
    checkpoints: list[int]
    head_rest: int = 0  # steps until the draft head is asked again
    head_misses: int = 0

    @property
    def gap(self) -> int:
        return len(self.sequence.tokens) - len(self.track.tokens)


@dataclass
class _Work:
    running: _Running
    tokens: list[int]
    outputs: int
    guesses: list[Guess] = field(default_factory=list)
    drafted: int = 0


class Scheduler:
    def __init__(self, model: Model, slots: int, least_draft_chance: float) -> None:
        self._model, self._slots = model, slots
        self._capacity = model.plan.context
        contexts = [model.context, *([model.head.context] if model.head else [])]
        self.cache = PrefixCache(contexts, slots, model.plan.size(Part.PREFIX_CACHE), rewinds=model.rewinds)
        self._policy = DraftPolicy(least_draft_chance)
        self._shared_prefill = 2 * _LEAST_SHARED_PREFILL
        self._finished: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.running: list[_Running] = []  # oldest first
        self.tokens_computed = 0  # drafts that were dropped don't count
        self.tokens_written = 0

    def cancel(self, numbers: frozenset[int]) -> None:
        for sequence in [*self.waiting, *(running.sequence for running in self.running)]:
            if sequence.number in numbers:
                sequence.finish(FinishReason.CANCELLED)
        self._retire()

    def take_events(self) -> list[tuple[int, list[Event]]]:
        live = (running.sequence for running in self.running if running.sequence.request.streamed)
        taken = []
        for sequence in (*self._finished, *live):
            if sequence.events:
                taken.append((sequence.number, sequence.events))
                sequence.events = []
        self._finished.clear()
        return taken

    def _retire(self) -> None:
        for running in [running for running in self.running if running.sequence.finished]:
            self._release(running)
            self._finished.append(running.sequence)
        for sequence in [sequence for sequence in self.waiting if sequence.finished]:
            self.waiting.remove(sequence)
            self._finished.append(sequence)

    def _release(self, running: _Running) -> None:
        self.running.remove(running)
        self.cache.release(running.track)
        if self._model.head:
            self._model.head.forget(running.track.slot)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self._slots and self._may_start(self.waiting[0]):
            sequence = self.waiting.popleft()
            # The last token is always run, for its logits, and so is each one whose successor needs a score.
            needs_scores = sequence.scored < len(sequence.request.prompt)
            reusable = max(0, sequence.scored - 1) if needs_scores else len(sequence.tokens) - 1
            track = self.cache.acquire(sequence.tokens[:reusable], self._capacity)
            sequence.start(len(track.tokens))
            self.running.append(_Running(sequence, track, PromptLookup(sequence.tokens), self._checkpoints(sequence)))

    def _may_start(self, sequence: Sequence) -> bool:
        wanted = sum(len(each.sequence.tokens) + min(_HEADROOM, each.sequence.tokens_left) for each in self.running)
        if self.running and wanted + len(sequence.tokens) > self._capacity:
            return False
        return sequence.request.score_prompt or not any(
            each.gap > _WORTH_WAITING_FOR
            and common_prefix(each.sequence.tokens, sequence.tokens) > len(each.track.tokens) + _WORTH_WAITING_FOR
            for each in self.running
        )

    def _checkpoints(self, sequence: Sequence) -> list[int]:
        """After the system prompt, and at the last two turns; or just before the end of a raw prompt."""
        if self._model.rewinds:
            return []
        prompt, turn_token = sequence.request.prompt, sequence.request.turn_token
        turns = [index for index, token in enumerate(prompt) if token == turn_token and index > 1]
        return sorted({*turns[:1], *turns[-2:]} if turns else {len(prompt) - 1})

    def step(self) -> None:
        began = time.perf_counter()
        if not self._read_a_tile():
            works = self._plan()
            self._run(works)
            self._measure(works, time.perf_counter() - began)
        self._retire()

    def _make_room(self, cells: int, running: _Running) -> bool:
        """Sets younger sequences aside, and at last this one. The oldest always fits, so all finish in the end."""
        while not self.cache.make_room(cells, self._capacity):
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.appendleft(youngest.sequence)
            if youngest is running:
                return False
        return True

    def _read_a_tile(self) -> bool:
        """A picture's tile can't share a batch, so it takes a step of its own."""
        projector = self._model.projector
        running = next((each for each in self.running if each.sequence.tokens[len(each.track.tokens)] < 0), None)
        if not projector or not running:
            return False
        sequence, track = running.sequence, running.track
        tile = sequence.tokens[len(track.tokens)]
        rest = sequence.tokens[len(track.tokens) :]
        count = common_prefix(rest, [tile] * len(rest))
        if self._make_room(count, running):
            taken = projector.read_tile(
                self._model.context, track.slot, track.position, tile, sequence.request.pictures
            )
            if not self._settle_experts({running: count}):
                return True
            track.tokens += rest[:count]
            track.gaps[len(track.tokens)] = count - taken
            self.tokens_computed += count
            sequence.events.append(Progress(len(track.tokens), len(sequence.tokens)))
        return True

    def _plan(self) -> list[_Work]:
        decoding = sum(running.gap == 1 for running in self.running)
        batch = max(self._model.plan.prefill, MOST_OUTPUTS) - decoding
        prefill = min(batch, self._model.plan.prefill, self._shared_prefill if decoding else batch)
        spare_outputs = MOST_OUTPUTS - len(self.running)  # one is kept for each sequence
        works: list[_Work] = []
        cells = 0
        for running in list(self.running):
            if running not in self.running or (running.gap > 1 and prefill <= 0):
                continue
            work = self._next_chunk(running, prefill if running.gap > 1 else 1, spare_outputs + 1)
            if not self._make_room(cells + len(work.tokens), running):
                break
            works.append(work)
            cells += len(work.tokens)
            prefill -= len(work.tokens) * (running.gap > 1)
            spare_outputs -= max(0, work.outputs - 1)
        if all(work.running.gap == 1 for work in works):
            busy = sum(len(running.track.tokens) for running in self.running)
            for work in works:
                self._draft(work, min(spare_outputs // len(works), self._capacity - busy - cells))
                cells += work.drafted
            self.cache.make_room(cells, self._capacity)
        return works

    def _next_chunk(self, running: _Running, most: int, most_outputs: int) -> _Work:
        sequence, start = running.sequence, len(running.track.tokens)
        scoring = sequence.scored < len(sequence.request.prompt)
        end = min(start + most, len(sequence.tokens), *(end for end in running.checkpoints if end > start))
        if scoring:
            end = min(end, max(start, sequence.scored - 1) + most_outputs)
        tokens = sequence.tokens[start:end]
        if sequence.request.pictures:
            tokens = tokens[: next((index for index, token in enumerate(tokens) if token < 0), None)]
        end = start + len(tokens)
        first_output = max(start, sequence.scored - 1) if scoring else len(sequence.tokens) - 1
        return _Work(running, tokens, max(0, end - first_output))

    def _draft(self, work: _Work, most: int) -> None:
        running, head = work.running, self._model.head
        most = min(most, self._model.draft_tokens, running.sequence.tokens_left - 1)
        if most <= 0:
            return
        work.guesses, work.drafted = self._policy.choose(running.lookup.guesses(), most)
        running.head_rest -= 1
        if head and work.drafted < min(most, 2) and running.head_rest <= 0:
            guesses = head.guesses(running.track.slot, running.track.position, work.tokens[0])
            work.guesses, work.drafted = self._policy.choose(head_guesses(guesses), most)
            # Asking the head costs time, so it is asked less often while its guesses aren't worth drafting.
            running.head_misses = 0 if work.drafted else running.head_misses + 1
            running.head_rest = min(running.head_misses // 2, _LONGEST_HEAD_REST)
        work.tokens += [token for token, _ in work.guesses[: work.drafted]]
        work.outputs += work.drafted

    def _run(self, works: list[_Work]) -> None:
        model = self._model
        chunks = [Chunk(w.running.track.slot, w.running.track.position, w.tokens, w.outputs) for w in works]
        model.context.decode(chunks)
        if model.head:
            model.head.mirror(chunks)
        if not self._settle_experts({work.running: len(work.tokens) for work in works}):
            return
        end = 0
        for work in works:
            end += len(work.tokens)
            try:
                self._take_results(work, end)
            except RequestError as error:
                self._fail(work.running, error)

    def _settle_experts(self, tokens: dict[_Running, int]) -> bool:
        """Divides a step's use of experts among its sequences. False if a read failed, which ends them all."""
        total = sum(tokens.values())
        try:
            experts = self._model.tiers.after_step(total)
        except ExpertReadError as error:
            for running in tokens:
                self._fail(running, error)
            return False
        for running, count in tokens.items():
            running.sequence.count_experts(experts, count / total)
        return True

    def _fail(self, running: _Running, error: StrataError) -> None:
        running.sequence.finish(FinishReason.FAILED, str(error), refused=isinstance(error, RequestError))
        self.cache.roll_back(running.track, 0)

    def _take_results(self, work: _Work, end: int) -> None:
        running, sequence, track = work.running, work.running.sequence, work.running.track
        known = len(work.tokens) - work.drafted
        complete = known == running.gap
        track.tokens += work.tokens
        row = end - work.outputs
        while row < end and sequence.scored < len(sequence.request.prompt):
            sequence.score_prompt(self._model.context.logits(row))
            row += 1
        accepted = self._verify(work, row) if complete else 0
        self.tokens_computed += known + accepted
        self.tokens_written += complete + accepted
        if accepted < work.drafted:
            self.cache.roll_back(track, len(track.tokens) - work.drafted + accepted)
        if len(track.tokens) in running.checkpoints:
            self.cache.checkpoint(track)
        if not complete and len(track.tokens) < len(sequence.request.prompt):
            sequence.events.append(Progress(len(track.tokens), len(sequence.request.prompt)))

    def _verify(self, work: _Work, row: int) -> int:
        """Samples from each row in turn, for as long as the drafts are what was sampled. Returns how many were."""
        sequence, accepted = work.running.sequence, 0
        sequence.drafted += work.drafted
        while True:
            before = len(sequence.tokens)
            sequence.advance(self._model.context.logits(row + accepted))
            if sequence.finished or accepted == len(work.guesses):
                return accepted
            guess, kind = work.guesses[accepted]
            self._policy.note_guess(kind, right=guess == sequence.tokens[before])
            for token in sequence.tokens[before:]:  # several, when the thinking has just been closed
                if accepted == work.drafted or token != work.guesses[accepted][0]:
                    return accepted
                accepted += 1
                sequence.accepted += 1

    def _measure(self, works: list[_Work], seconds: float) -> None:
        drafted = sum(work.drafted for work in works)
        known = sum(len(work.tokens) for work in works) - drafted
        if known == len(works):
            self._policy.note_step(len(works), drafted, seconds)
        elif known >= _LEAST_SHARED_PREFILL:
            # When experts stream to a GPU, a chunk costs much the same at any size, so small ones only waste time.
            least = self._model.plan.prefill // 4 if self._model.tiers.streams_experts else _LEAST_SHARED_PREFILL
            self._shared_prefill = max(least, _LEAST_SHARED_PREFILL, int(known / seconds * _SHARED_PREFILL_SECONDS))
