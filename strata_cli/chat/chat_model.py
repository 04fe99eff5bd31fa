"""A running model that can be talked to."""

from dataclasses import replace
from functools import partial
from typing import Self

from strata_cli.base.errors import ContextOverflowError, RequestError
from strata_cli.base.files import read_text
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Turn
from strata_cli.chat.prompt.landmarks import find_landmarks
from strata_cli.chat.prompt.placeholders import prepare_turn
from strata_cli.chat.prompt.prompter import Prompter
from strata_cli.chat.prompt.template import PLAIN_TEMPLATE, Template, template_in
from strata_cli.chat.prompt.tool_names import with_writable_names
from strata_cli.engine.client import Engine
from strata_cli.engine.types.request import Request
from strata_cli.llama.parent.isolated import quantize
from strata_cli.llama.parent.outlook import describe_outlook
from strata_cli.llama.parent.sizing import best_size
from strata_cli.packs.packer import Packer
from strata_cli.packs.roles import is_diffusion
from strata_cli.planning.shortage import vram_shortage
from strata_cli.planning.spec import ModelSpec, model_spec

_MAX_TEMPLATE_BYTES = 2**20


def find_model(reference: str | None, options: EngineOptions, reporter: Reporter) -> ModelSpec:
    """Packs the model first if it has to."""
    packer = Packer(quantize, reporter, partial(best_size, options), partial(describe_outlook, options))
    return model_spec(packer.obtain(reference), options)


def template_source(spec: ModelSpec, reporter: Reporter) -> str:
    if spec.options.chat_template:
        return template_in(read_text(spec.options.chat_template, _MAX_TEMPLATE_BYTES))
    source = spec.shards.header.metadata.get("tokenizer.chat_template")
    if isinstance(source, str) and source:
        return source
    reporter.notice(f"{spec.name} has no chat template, so a plain one is used. --chat-template gives it another.")
    return PLAIN_TEMPLATE


class ChatModel:
    _why_no_chat = ""

    def __init__(self, spec: ModelSpec, reporter: Reporter) -> None:
        self.template_source = source = template_source(spec, reporter)
        Template(source, "", "").check_shows_messages()  # before the wait for the model
        self.name = spec.name
        if is_diffusion(spec.shards.header):
            self._why_no_chat = f"{spec.name} is a diffusion model, and Strata has no diffusion sampler."
            reporter.notice(f"{self._why_no_chat} It can't chat, and its completions are good only for timing it.")
        self.engine = Engine(spec, reporter)
        info = self.engine.info
        try:
            self.prompter = Prompter(Template(source, info.bos_text, info.eos_text), info.special_tokens)
            for notice in filter(None, (vram_shortage(spec, info.plan), *info.notices, *self.prompter.notices)):
                reporter.notice(notice)
        except BaseException:
            self.engine.close()
            raise

    def _as_seen(self, turn: Turn) -> Turn:
        return with_writable_names(prepare_turn(turn, sees_pictures=self.engine.info.sees_pictures))

    def count_tokens(self, turn: Turn) -> int:
        turn = self._as_seen(turn)
        return len(self.engine.tokenize(self.prompter.prompt(turn).parts))

    def prepare(self, turn: Turn) -> Request:
        """Raises RequestError if the turn can't be run."""
        if self._why_no_chat:
            raise RequestError(f"{self._why_no_chat}\nName a chat model.")
        turn = self._as_seen(turn)
        prompt = self.prompter.prompt(turn)
        landmarks = find_landmarks(turn, prompt.parts, lambda tagged: self.prompter.prompt(tagged).parts)
        tokenized = self.engine.locate(prompt.parts, [landmark.position for landmark in landmarks])
        if len(tokenized.tokens) >= self.engine.info.plan.context:  # before any grammar is compiled
            raise ContextOverflowError(len(tokenized.tokens), self.engine.info.plan.context)
        last = len(tokenized.tokens) - 1  # always run, for its logits
        placed = [
            replace(mark, position=min(at, last)) for mark, at in zip(landmarks, tokenized.positions, strict=True)
        ]
        request = replace(self.prompter.request(turn, prompt, tokenized.tokens), landmarks=placed)
        self.engine.check(request)
        return request

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
