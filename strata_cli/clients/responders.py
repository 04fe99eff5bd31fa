"""A running server as the one that answers a chat, where it can do so as the user has asked."""

import base64
from dataclasses import replace

from strata_cli.base.json_values import Json
from strata_cli.base.options import EngineOptions
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import chosen_sampling
from strata_cli.chat.conversation import Turn
from strata_cli.clients.registry import RunningServer, require_usable, running_servers, why_unusable
from strata_cli.clients.remote import RemoteResponder, Server, fetch_status, load_model, post_json
from strata_cli.clients.wire import model_changes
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
    def __init__(self, remote: RemoteResponder, server: Server, *, may_use_disk: bool = True) -> None:
        self._remote, self._server, self._may_use_disk = remote, server, may_use_disk
        self.name, self.context, self.sees_pictures = remote.name, remote.context, remote.sees_pictures

    def reply(self, turn: Turn, reporter: Reporter) -> Replying:
        if not self._may_use_disk:
            turn = replace(turn, cache_scope=replace(turn.cache_scope, on_disk=False))
        return self._remote.reply(turn, reporter)

    def count_tokens(self, part: str | Picture) -> int:
        body = {"model": self.name, "messages": [{"role": "user", "content": [_content_block(part)]}]}
        return int(post_json(self._server, _COUNT_ROUTE, body, Reporter())["input_tokens"])

    def close(self) -> None:
        self._remote.close()


def _flags_beyond(server: RunningServer, status: Json, options: EngineOptions) -> list[str]:
    """Those that change what the model answers, and that the server lacks."""
    theirs = dict(status["model_changes"])
    if "chat_template" in options.given:  # the server has read that file once, and it may have been edited since
        theirs.pop("--chat-template", None)
    flags = [flag for flag, value in model_changes(options).items() if theirs.get(flag) != value]
    if "max_context" in options.given and (options.max_context or 0) > server.context:
        flags.append("--max-context")
    return flags


def report_servers_model(status: Json, reporter: Reporter) -> None:
    """Tells what the user may not expect of a model that they didn't load."""
    if changes := [f"{flag} {value}" for flag, value in status["model_changes"].items()]:
        reporter.notice(f"The server runs it with {' and '.join(changes)}.")
    if (plan := status["plan"]) and plan["gpus"] and not plan["gpu_layers"]:
        reporter.notice(
            f"The server runs it without {' or '.join(plan['gpus'])}, which has too little free VRAM for any of it.\n"
            "Close other programs that use the GPU, and restart the server."
        )


def _server_with(model: str, reporter: Reporter) -> RunningServer | None:
    """One whose current model this is. If it is still loading that, this waits."""
    servers = [server for server in running_servers(starting=True) if server.model == model]
    if not servers:
        return None
    server = next((each for each in servers if not why_unusable(each)), servers[0])
    require_usable(server)  # it still holds the memory, so a second copy of the model may not fit
    return load_model(server, model, None, reporter) if server.starting else server


def server_responder(spec: ModelSpec, reporter: Reporter) -> Responder | None:
    """None if the chat must load the model itself."""
    server = _server_with(spec.name, reporter)
    if not server:
        return None
    status = fetch_status(server, brief=True)
    if flags := " or ".join(_flags_beyond(server, status, spec.options)):
        reporter.notice(f"A server has this model, but a chat can't give it {flags}, so it is loaded again.")
        return None
    reporter.notice(f"Using the server at {server.url}, which has this model. Its engine settings apply.")
    report_servers_model(status, reporter)
    remote = RemoteResponder(server, chosen_sampling(spec.options))
    return ServerResponder(remote, server, may_use_disk=spec.options.disk_cache_gib != 0)
