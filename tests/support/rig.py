"""A scheduler over a real model, in the test's own process, where every batch can be watched."""

from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.prompt.prompter import Prompter
from strata_cli.chat.prompt.template import Template
from strata_cli.engine.batcher import Batcher
from strata_cli.engine.types.request import Request
from strata_cli.llama.model import Model
from tests.support.engines import GREEDY, spec_of
from tests.support.tiny import THINKING_CHATML


class Rig:
    def __init__(self, path, **options):
        spec = spec_of(path, **{"spec_min_p": 0, **options})
        self.spec = spec
        self.model = Model(spec, lambda _: None)
        self.batcher = Batcher(self.model, spec)
        self.scheduler, self.store = self.batcher.scheduler, self.batcher.store
        self.encode = self.model.vocabulary.encode
        self.batches, self.replies = [], []
        decode = self.model.context.decode
        self.model.context.decode = lambda chunks: (self.batches.append(chunks), decode(chunks))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.model.context.close()
        self.model.tiers.close()

    def add(self, request):
        self.batcher.submit([(len(self.replies), request)])
        self.replies.append(reply := CollectedReply())
        reply.sequence = self.scheduler.waiting[-1].sequence if self.scheduler.waiting else None
        return reply

    def ask(self, prompt, **options):
        return self.add(
            Request(prompt=self.encode(prompt), **{"sampling": GREEDY, "logprobs": 5, "ignore_eos": True, **options})
        )

    def step(self):
        self.batcher.admit()
        if self.scheduler.running:
            self.batcher.step()
        for number, events in self.batcher.take_events():
            self.replies[number].add(events)

    def evict_all(self):
        self.store.make_room(10**9)

    def finish(self, reply=None):
        self.step()
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        return reply

    def chat(self, chat_turn):
        prompter = Prompter(Template(THINKING_CHATML, "", ""), self.model.vocabulary.special)
        prompt = prompter.prompt(chat_turn)
        return self.finish(self.add(prompter.request(chat_turn, prompt, self.encode("".join(prompt.parts)))))
