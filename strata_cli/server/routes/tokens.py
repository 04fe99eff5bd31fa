"""The routes that turn text into a chat model's tokens, and back."""

from functools import partial

from pydantic import AliasChoices, Field, StrictInt
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from strata_cli.base.json_values import Json
from strata_cli.chat.chat_model import ChatModel
from strata_cli.server.apis import messages
from strata_cli.server.apis.field_types import Lenient, spelled
from strata_cli.server.service import Service


class _Text(Lenient):
    model: str = ""
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    content: object = None  # llama-server's name for it, whose senders expect no BOS unless they ask
    add_special_tokens: bool | None = spelled("add_special_tokens", "add_special")
    parse_special: bool = True
    with_pieces: bool = False

    @property
    def adds_bos(self) -> bool:
        asked = self.content is None if self.add_special_tokens is None else self.add_special_tokens
        return asked and bool(self.prompt)


class _Tokens(Lenient):
    model: str = ""
    tokens: list[StrictInt] = Field(max_length=2**21, fail_fast=True)


def _with_piece(token: int, piece: bytes) -> Json:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}


def _tokenized(model: ChatModel, body: _Text) -> Response:
    parts = [body.prompt] if body.parse_special else model.prompter.as_text(body.prompt)
    tokens = model.engine.tokenize(parts, add_bos=body.adds_bos)
    listed = list(map(_with_piece, tokens, model.engine.pieces(tokens))) if body.with_pieces else tokens
    return JSONResponse({"tokens": listed, "count": len(tokens), "max_model_len": model.engine.info.plan.context})


class Tokens:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def count(self, request: Request) -> Response:
        body = await self._service.read(request, messages.Body)
        async with self._service.using(request, await self._service.resolve(body.model)) as model:
            count = await self._service.work(request, lambda: model.count_tokens(body.turn()))
        return JSONResponse({"input_tokens": count})

    async def tokenize(self, request: Request) -> Response:
        body = await self._service.read(request, _Text)
        async with self._service.using(request, await self._service.resolve(body.model)) as model:
            return await self._service.work(request, partial(_tokenized, model, body))

    async def detokenize(self, request: Request) -> Response:
        body = await self._service.read(request, _Tokens)
        async with self._service.using(request, await self._service.resolve(body.model)) as model:
            text = await self._service.work(request, partial(model.engine.detokenize, body.tokens))
        return JSONResponse({"prompt": text, "content": text})

    async def info(self, request: Request) -> Response:
        info = (await self._service.current_record(request)).info
        return JSONResponse({"eos_token": info.eos_text, "bos_token": info.bos_text or None, "pad_token": None})
