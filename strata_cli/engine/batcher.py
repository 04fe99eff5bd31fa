"""A loaded model with its scheduler and runner: requests go in, and each step brings events out."""

from strata_cli.base.errors import RequestError
from strata_cli.engine.kv.store import PrefixCache
from strata_cli.engine.runner import Runner
from strata_cli.engine.scheduler import Limits, Scheduler
from strata_cli.engine.sequence import Sequence
from strata_cli.engine.speculative.policy import DraftPolicy
from strata_cli.engine.types.events import Event, Finish, FinishReason
from strata_cli.engine.types.request import Request
from strata_cli.llama.model import Model
from strata_cli.planning.plan import MOST_OUTPUTS, Part
from strata_cli.planning.spec import ModelSpec


class Batcher:
    def __init__(self, model: Model, spec: ModelSpec) -> None:
        plan, slots = model.plan, spec.options.parallel
        self.model = model
        contexts = [model.context, *([model.head.context] if model.head else [])]
        self.store = PrefixCache(contexts, slots, plan.context, plan.size(Part.PREFIX_CACHE), rewinds=model.rewinds)
        # When experts stream to a GPU, a chunk costs much the same at any size, so small ones only waste time.
        least_shared = plan.prefill // 4 if model.tiers.streams_experts else 0
        self.scheduler = Scheduler[Sequence](self.store, Limits(slots, plan.prefill, MOST_OUTPUTS, least_shared))
        self.runner = Runner(model, self.scheduler, DraftPolicy(spec.options.spec_min_p))
        self._ended: list[tuple[int, list[Event]]] = []

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def submit(self, number: int, request: Request) -> None:
        try:
            self.scheduler.waiting.append(Sequence(number, request, self.model))
        except RequestError as error:
            self._ended.append((number, [Finish(FinishReason.FAILED, str(error), len(request.prompt), refused=True)]))

    def cancel(self, numbers: frozenset[int]) -> None:
        for sequence in [*self.scheduler.waiting, *(task.sequence for task in self.scheduler.running)]:
            if sequence.number in numbers:
                sequence.finish(FinishReason.CANCELLED)
        self._retire()

    def step(self) -> None:
        self.runner.step()
        self._retire()

    def _retire(self) -> None:
        self._ended += [(sequence.number, sequence.events) for sequence in self.scheduler.retire()]

    def take_events(self) -> list[tuple[int, list[Event]]]:
        taken, self._ended = self._ended, []
        for task in self.scheduler.running:
            if task.sequence.events and task.sequence.request.streamed:
                taken.append((task.sequence.number, task.sequence.events))
                task.sequence.events = []
        return taken
