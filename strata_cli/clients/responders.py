"""A running server as the one that answers a chat, where it can do so as the user has asked."""

import base64
import os
from dataclasses import replace

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Turn
from strata_cli.clients.registry import RunningServer, running_servers
from strata_cli.clients.remote import RemoteResponder, attach
from strata_cli.planning.spec import ModelSpec
from strata_cli.sessions.responder import Replying, Responder

_COUNT_ROUTE = "/v1/messages/count_tokens"


def _content_block(part: str | Picture) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part or " "}
    # The server knows a picture's format by its bytes.
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(part.data).decode()}
    return {"type": "image", "source": source}


class ServerResponder:
    def __init__(self, remote: RemoteResponder, server: RunningServer, *, may_use_disk: bool = True) -> None:
        self._remote, self._server, self._may_use_disk = remote, server, may_use_disk
        self.name, self.context, self.sees_pictures = remote.name, remote.context, remote.sees_pictures

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        if not self._may_use_disk:
            turn = replace(turn, cache_scope=replace(turn.cache_scope, on_disk=False))
        return self._remote.reply(turn, reporter)

    def count_tokens(self, part: str | Picture) -> int:
        import httpx2

        url, headers = self._server.url + _COUNT_ROUTE, self._server.headers
        body = {"model": self.name, "messages": [{"role": "user", "content": [_content_block(part)]}]}
        try:
            answer = httpx2.post(url, json=body, headers=headers, timeout=None, trust_env=False).json()
        except (httpx2.HTTPError, ValueError):
            raise StrataError(f"The server at {self._server.url} has stopped answering.") from None
        if "error" in answer:
            raise RequestError(answer["error"]["message"])
        return int(answer["input_tokens"])

    def close(self) -> None:
        self._remote.close()


def _flags_beyond(server: RunningServer, spec: ModelSpec) -> list[str]:
    """Those that change what the model is given, and that a server can't take from a chat.

    Variables and config.toml are left out, since the server has read them too.
    """
    names = ["chat_template", "mmproj", "rope_scale"]
    if not server.starting and (spec.options.max_context or 0) > server.context:
        names.append("max_context")
    flags = [name for name in names if name in spec.options.given and not os.environ.get(f"STRATA_{name.upper()}")]
    return ["--" + name.replace("_", "-") for name in flags]


def server_responder(spec: ModelSpec, reporter: Reporter) -> Responder | None:
    """None if the chat must load the model itself."""
    server = next((each for each in running_servers(starting=True) if each.model == spec.name), None)
    if not server:
        return None
    if flags := " or ".join(_flags_beyond(server, spec)):
        reporter.notice(f"A server has this model, but a chat can't give it {flags}, so it is loaded again.")
        return None
    remote = attach(spec, reporter)
    return ServerResponder(remote, server, may_use_disk=spec.options.disk_cache_gib != 0) if remote else None
