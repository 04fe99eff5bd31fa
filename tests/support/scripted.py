"""A model that writes what a test tells it to, through the real templates, parsers and stop matcher."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import uvicorn

from strata_cli.base.errors import ContextOverflowError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.prompter import Prompter
from strata_cli.chat.template import Template
from strata_cli.engine.output.reply import Reply
from strata_cli.engine.types.events import Finish, FinishReason, Progress, Started
from strata_cli.engine.types.messages import Tokenized
from strata_cli.server.app import make_app
from strata_cli.server.service import Service
from tests.support.program import eventually
from tests.support.tiny import CHATML


class ScriptedEngine:
    """A token is a character. Replies come from `script`, whose last entry repeats."""

    def __init__(self, script):
        self.script, self.prompts, self.requests = list(script), [], []
        self.gate = threading.Event()  # a reply waits here after `pause_after` characters
        self.pause_after = None
        self.seconds_per_token = 0
        self.spec = SimpleNamespace(options=EngineOptions(parallel=1))
        self.info = SimpleNamespace(plan=SimpleNamespace(context=100_000), sees_pictures=True)
        self.cancelled = set()
        self._submitting = threading.Lock()

    def tokenize(self, parts, add_bos=True):
        self.prompts.append(
            "".join(part if isinstance(part, str) else "<picture>" * hasattr(part, "data") for part in parts)
        )
        return list(map(ord, self.prompts[-1]))

    def locate(self, parts, offsets):
        return Tokenized(self.tokenize(parts), list(offsets))

    def check(self, request):
        if len(request.prompt) >= self.info.plan.context:
            raise ContextOverflowError(len(request.prompt), self.info.plan.context)

    def submit(self, requests, sink):
        with self._submitting:
            first = len(self.requests)
            for index, request in enumerate(requests):
                self.requests.append(request)
                text = self.script.pop(0) if len(self.script) > 1 else self.script[0]
                threading.Thread(target=self._write, args=(first + index, text, sink, index), daemon=True).start()
            return list(range(first, len(self.requests)))

    def _write(self, number, text, sink, index):
        request, cause, written = self.requests[number], FinishReason.END_OF_TURN, 0
        reply, size = Reply(request.stops, request.parser()), len(request.prompt)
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

    def close(self):
        self.cancel(*range(len(self.requests)))


class ScriptedModel(ChatModel):
    def __init__(self, *script, template=CHATML, name="scripted"):
        self.name, self.engine = name, ScriptedEngine(script)
        self.prompter = Prompter(Template(template, "", ""), {})


@contextmanager
def scripted_server(model, **options):
    settings = ServerOptions(**options)
    app = make_app(Service(model, settings.queue), settings)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="error", lifespan="off", ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
            yield client
    finally:
        model.engine.close()
        server.should_exit = True
        thread.join()
