"""What the APIs that take a bare prompt share: no template is applied, and the reply is all text."""

from strata_cli.chat.chat_model import ChatModel
from strata_cli.chat.infill import InfillPrompt
from strata_cli.engine.types.request import Request
from strata_cli.grammar.schema_rules import json_rule
from strata_cli.server.apis.fields import Generation


def prompt_tokens(model: ChatModel, prompt: str | list[int], suffix: str = "", *, add_bos: bool = True) -> list[int]:
    if suffix:
        return InfillPrompt(model, prompt, suffix).tokens(add_bos=add_bos)
    return model.engine.tokenize([prompt], add_bos=add_bos) if isinstance(prompt, str) else prompt


def raw_request(body: Generation, prompt: list[int], logprobs: int | None) -> Request:
    shape = body.shape()
    grammar = shape.grammar if shape.schema is None else f"start: {json_rule(shape.schema, shape.field, strict=True)}"
    return Request(
        prompt=prompt,
        max_tokens=body.cap,
        min_tokens=body.min_tokens,
        stops=body.stops,
        stop_tokens=body.stop_token_ids,
        sampling=body.sampling(),
        ignore_eos=body.ignore_eos and not grammar,
        grammar=grammar,
        logprobs=logprobs,
        streamed=body.stream,
        cache_scope=body.cache_scope,
    )
