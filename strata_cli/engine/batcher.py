"""A loaded model with its scheduler and runner: requests go in, and each step brings events out."""

from dataclasses import replace

from strata_cli.base.errors import RequestError
from strata_cli.engine.kv.disk import DiskTier, cache_folder
from strata_cli.engine.kv.identity import state_key
from strata_cli.engine.kv.store import PrefixStore
from strata_cli.engine.runner import Runner
from strata_cli.engine.scheduler import Limits, Scheduler
from strata_cli.engine.sequence import Sequence
from strata_cli.engine.speculative.policy import DraftPolicy, WindowPolicy
from strata_cli.engine.task import Task
from strata_cli.engine.types.events import Event, Finish, FinishReason, Reuse
from strata_cli.engine.types.request import Request
from strata_cli.llama.memory import ModelMemory
from strata_cli.llama.model import Model
from strata_cli.planning.plan import MOST_OUTPUTS, Part
from strata_cli.planning.spec import ModelSpec


def _open_disk_tier(model: Model, spec: ModelSpec) -> DiskTier | None:
    gib = spec.options.disk_cache_gib
    if gib == 0:
        return None
    key = state_key(spec, model.plan.context, with_head=model.head is not None)
    return DiskTier(cache_folder(), key, None if gib is None else int(gib * 2**30), rewinds=model.rewinds)


def _last_events(task: Task[Sequence]) -> list[Event]:
    reuse = task.reuse or Reuse()
    return [replace(event, reuse=reuse) if isinstance(event, Finish) else event for event in task.sequence.events]


class Batcher:
    def __init__(self, model: Model, spec: ModelSpec) -> None:
        plan, slots = model.plan, model.plan.sequences
        self.model, self.disk = model, _open_disk_tier(model, spec)
        memory = ModelMemory(model.context, model.head.context if model.head else None, rewinds=model.rewinds)
        self.store = PrefixStore(memory, slots, plan.context, plan.size(Part.PREFIX_CACHE), self.disk)
        # When experts stream to a GPU, a chunk costs much the same at any size, so small ones only waste time.
        least_shared = plan.prefill // 4 if plan.uploads_experts else 0
        self.scheduler = Scheduler[Sequence](self.store, Limits(slots, plan.prefill, MOST_OUTPUTS, least_shared))
        policy = (WindowPolicy if plan.gpu_layers else DraftPolicy)(spec.options.spec_min_p)
        self.runner = Runner(model, self.scheduler, policy)
        self._ended: list[tuple[int, list[Event]]] = []

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def submit(self, number: int, request: Request) -> None:
        try:
            self.scheduler.add(Sequence(number, request, self.model))
        except RequestError as error:
            self._ended.append((number, [Finish(FinishReason.FAILED, str(error), len(request.prompt), refused=True)]))

    def cancel(self, numbers: frozenset[int]) -> None:
        for task in (*self.scheduler.waiting, *self.scheduler.running):
            if task.sequence.number in numbers:
                task.sequence.finish(FinishReason.CANCELLED)
        self._retire()
        if self.model.projector and not self.scheduler.next_picture():
            self.model.projector.abandon()

    def step(self) -> bool:
        """Whether anything got further."""
        progressed = self.runner.step()
        self._retire()
        return progressed

    def _retire(self) -> None:
        self._ended += [(task.sequence.number, _last_events(task)) for task in self.scheduler.retire()]

    def take_events(self) -> list[tuple[int, list[Event]]]:
        taken, self._ended = self._ended, []
        for task in self.scheduler.running:
            sequence = task.sequence
            if sequence.events and (sequence.request.streamed or task.computed <= len(task.prompt)):
                taken.append((sequence.number, sequence.events))
                sequence.events = []
        return taken
