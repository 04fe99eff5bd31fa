"""A model that writes what a test tells it to, through the real templates, parsers and stop matcher."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import httpx2

from strata_cli.base.errors import ContextOverflowError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.prompt.prompter import Prompter
from strata_cli.chat.prompt.template import Template
from strata_cli.engine.output.processor import OutputProcessor
from strata_cli.engine.types.events import Finish, FinishReason, Progress, Started
from strata_cli.engine.types.messages import Tokenized
from strata_cli.server.host import Host, SwapPolicy
from strata_cli.server.run import answering, claim_port
from tests.support.program import eventually
from tests.support.tiny import CHATML


@dataclass
class _Plan:
    context: int = 100_000
    sequences: int = 1
    gpus: tuple = ()
    gpu_layers: int = 0
    places: dict = field(default_factory=dict)


class ScriptedEngine:
    """A token is a character. Replies come from `script`, whose last entry repeats."""

    def __init__(self, script):
        self.script, self.prompts, self.requests = list(script), [], []
        self.gate = threading.Event()  # a reply waits here after `pause_after` characters
        self.pause_after = None
        self.seconds_per_token = 0
        shards = SimpleNamespace(paths=["scripted.gguf"])
        self.spec = SimpleNamespace(options=EngineOptions(parallel=1), sampling=Sampling(), shards=shards)
        self.spec.shape = SimpleNamespace(trained_context=100_000)
        self.info = SimpleNamespace(plan=_Plan(), sees_pictures=True, bos_text="", eos_text="", infill=None)
        self.state, self.restarts = "running", 0
        self.cancelled = set()
        self._submitting = threading.Lock()

    def tokenize(self, parts, add_bos=True):
        self.prompts.append(
            "".join(part if isinstance(part, str) else "<picture>" * hasattr(part, "data") for part in parts)
        )
        return list(map(ord, self.prompts[-1]))

    def locate(self, parts, offsets, add_bos=True):
        return Tokenized(self.tokenize(parts), list(offsets))

    def check(self, request):
        if len(request.prompt) >= self.info.plan.context:
            raise ContextOverflowError(len(request.prompt), self.info.plan.context)

    def submit(self, requests, sink):
        with self._submitting:
            assert self.state != "stopped", "a request reached a model that had been closed"
            first = len(self.requests)
            for index, request in enumerate(requests):
                self.requests.append(request)
                text = self.script.pop(0) if len(self.script) > 1 else self.script[0]
                threading.Thread(target=self._write, args=(first + index, text, sink, index), daemon=True).start()
            return list(range(first, len(self.requests)))

    def _write(self, number, text, sink, index):
        request, cause, written = self.requests[number], FinishReason.END_OF_TURN, 0
        reply, size = OutputProcessor(request.stops, request.parser(), request.turn_ends), len(request.prompt)
        sink(index, [Started(size, 0), Progress(size // 2, size)])
        for character in text:
            while written == self.pause_after and number not in self.cancelled and not self.gate.wait(0.01):
                pass
            limits = {
                FinishReason.CANCELLED: number in self.cancelled,
                FinishReason.MAX_TOKENS: written == request.max_tokens,
                FinishReason.CONTEXT_FULL: written + size == self.info.plan.context,
            }
            cause = next((reason for reason, reached in limits.items() if reached), cause)
            if cause is not FinishReason.END_OF_TURN or reply.is_over:
                break
            written += 1
            time.sleep(self.seconds_per_token)
            if events := reply.feed(character.encode()):
                sink(index, events)
        events, reason, stop = reply.finish(cause)
        sink(index, [*events, Finish(reason, stop, size, 0, written, output_seconds=1, expert_hit_rate=0.75)])

    def cancel(self, *numbers):
        self.cancelled.update(numbers)

    def status(self, with_routing=False):
        return None

    def close(self):
        self.state = "stopped"
        self.cancel(*range(len(self.requests)))


class ScriptedModel(ChatModel):
    def __init__(self, *script, template=CHATML, name="scripted"):
        self.name, self.engine, self.template_source = name, ScriptedEngine(script), template
        self.prompter = Prompter(Template(template, "", ""), {})


class ScriptedLoader:
    """Loading waits at `gate`, and fails for a name in `broken`."""

    def __init__(self, *models):
        self.models, self.first = {model.name: model for model in models}, models[0].name
        self.options = EngineOptions()
        self.loaded, self.broken, self.gate = [], {}, threading.Event()
        self.changed = set()  # the names of loaded models that are to count as stale
        self.gate.set()

    def names(self):
        return sorted(self.models)

    def resolve(self, text):
        return next((name for name in self.models if name.lower() == text.lower()), None)

    def pack(self, name):
        return SimpleNamespace(name=name, manifest=SimpleNamespace(role="chat"))

    def has_changed(self, model):
        return model.name in self.changed

    def opener(self, name, context):
        def load(reporter):
            with reporter.task(f"Loading {name}", 1) as update:
                update(0.5)
                assert self.gate.wait(60)
            if name in self.broken:
                raise self.broken[name]
            self.loaded.append(name)
            self.changed.discard(name)
            self.models[name].engine.state = "running"
            return self.models[name]

        return load


@contextmanager
def hosting(loader, swap_policy=None, **options):
    """Yields the host, which may still be loading, and a client."""
    settings = ServerOptions(**{"port": 0, **options})
    host = Host(loader, Reporter(), settings.idle_unload, swap_policy or SwapPolicy())
    thread = threading.Thread(target=host.run)
    with claim_port(settings) as listener, answering(host, listener, settings) as url:
        thread.start()
        try:
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield host, client
        finally:
            host.stop()
            loader.gate.set()
            thread.join()


@contextmanager
def scripted_server(model, **options):
    with hosting(ScriptedLoader(model), **options) as (host, client):
        eventually(lambda: host.state == "running")
        yield client
