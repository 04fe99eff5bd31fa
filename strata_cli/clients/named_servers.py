"""`strata chat --server`: checks that an address is a Strata server of this version, and chats with its packs."""

import os
import ssl
import time
from contextlib import suppress
from dataclasses import replace

import strata_cli
from strata_cli.base.code_digest import running_code
from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json, parse_json
from strata_cli.base.options import EngineOptions, option_fields
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import chosen_sampling
from strata_cli.clients.address import NamedServer
from strata_cli.clients.remote import (
    NETWORK_ERRORS,
    LoadingWatch,
    RemoteResponder,
    UnknownPackError,
    fetch,
    fetch_status,
    load_model,
)
from strata_cli.clients.responders import ServerResponder, report_servers_model
from strata_cli.clients.wire import STATUS_ROUTE
from strata_cli.sessions.responder import Responder

_BUILD_PREFIX = "strata-"
_POLL_SECONDS = 0.25
_MOST_NAMED = 20


def _flags(options: EngineOptions) -> set[str]:
    """Variables and config.toml are left out: those are meant for the models of this machine."""
    return {name for name in options.given if not os.environ.get(f"STRATA_{name.upper()}")}


def refuse_engine_flags(options: EngineOptions) -> None:
    """Only the sampling and the context travel with a request."""
    for field in option_fields(options):
        if field.name in _flags(options) - {"max_context"} and field.metadata["group"] != "Sampling":
            raise StrataError(
                f"--{field.name.replace('_', '-')} can't be used with --server, whose engine has its own settings.\n"
                "Give it to `strata serve` on that machine."
            )


def _why_unreachable(server: NamedServer, error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        cause = f"TLS failed ({getattr(error, 'verify_message', None) or error.reason})"
        advice = "Strata itself serves plain http://. For a proxy's own certificate, set SSL_CERT_FILE."
    elif isinstance(error, OSError):
        cause = error.strerror or str(error)
        advice = "Check the address, the port and the firewall, and that `strata serve` has --host 0.0.0.0 there."
    else:
        cause, advice = "it doesn't answer in HTTP", "Check the address and the port."
    return f"Can't reach a server at {server.url}: {cause}.\n{advice}"


def _ask(server: NamedServer, route: str) -> Json:
    """Empty if the answer is not a JSON object, or is an error of no use to the user."""
    try:
        status, body = fetch(server, route)
    except NETWORK_ERRORS as error:
        raise StrataError(_why_unreachable(server, error)) from None
    answer = parse_json(body.decode(errors="replace"))
    if status == 401:
        problem = "refuses this API key" if server.api_key else "needs an API key"
        raise StrataError(f"The server at {server.url} {problem}.\nGive its key in STRATA_API_KEY or with --api-key.")
    match status, answer:
        case 200, dict():
            return dict(answer)
        case 403 | 500 | 503, {"error": {"message": str(message)}}:
            raise StrataError(f"The server at {server.url} answers HTTP {status}.\n{message[:500]}")
    return {}


def _await_first_model(server: NamedServer, reporter: Reporter) -> None:
    """Until that has loaded, a server answers for its status alone."""
    with LoadingWatch(reporter) as watch:
        while (status := _ask(server, f"{STATUS_ROUTE}?brief")).get("state") == "loading" and not status.get("plan"):
            watch.show("Waiting for the server to load its model", None)
            time.sleep(_POLL_SECONDS)


def _require_this_version(server: NamedServer) -> None:
    """A turn crosses the private route whole, so both ends must agree on all of its fields."""
    build = str(_ask(server, "/props").get("build_info"))
    if not build.startswith(_BUILD_PREFIX):
        raise StrataError(
            f"What answers at {server.url} is not a Strata server, or is one older than 0.2.0.\n"
            "Check the address and the port: `strata status` on the server's machine shows them."
        )
    if (version := build.removeprefix(_BUILD_PREFIX)) != strata_cli.__version__:
        raise StrataError(
            f"The server at {server.url} is Strata {version[:40]}, and this is {strata_cli.__version__}.\n"
            "Install the same version on both machines, and restart the server."
        )


def with_packs(server: NamedServer, reporter: Reporter) -> NamedServer:
    """The server with its packs listed, the current one first. Raises StrataError if a chat can't use it."""
    _await_first_model(server, reporter)
    _require_this_version(server)
    if _ask(server, f"{STATUS_ROUTE}?brief").get("source") != running_code().source:
        reporter.notice(
            f"The server at {server.url} runs other code than this Strata, as after an update, so a chat may fail.\n"
            "Update both machines, and restart the server."
        )
    return replace(server, packs=[entry["id"] for entry in _ask(server, "/v1/models").get("data", ())])


def _may_chat(server: NamedServer, pack: str) -> bool:
    """A pack that the server can't describe stays listed: choosing it shows what is wrong."""
    with suppress(*NETWORK_ERRORS):
        match parse_json(fetch(server, "/api/show", {"model": pack})[1].decode(errors="replace")):
            case {"capabilities": list(capabilities)}:
                return "completion" in capabilities
    return True


def with_chat_packs(server: NamedServer) -> NamedServer:
    """Without its embedding and reranking packs. It takes a request for each pack, so use it only to show them."""
    return replace(server, packs=[pack for pack in server.packs if _may_chat(server, pack)])


def named_responder(server: NamedServer, name: str | None, options: EngineOptions, reporter: Reporter) -> Responder:
    """With no name, the server's current model answers."""
    if not server.packs:
        raise StrataError(f"The server at {server.url} lists no packs.\nRun `strata pack` on its machine.")
    context = options.max_context if "max_context" in _flags(options) else None
    try:
        ready = load_model(server, name or server.packs[0], context, reporter)
    except UnknownPackError:
        choices = with_chat_packs(server).packs
        packs = ", ".join(choices[:_MOST_NAMED]) + (", …" if len(choices) > _MOST_NAMED else "")
        raise StrataError(
            f"The server at {server.url} has no pack called {name}.\nName one of these: {packs}."
        ) from None
    reporter.notice(f"Using {ready.model} on the server at {server.url}.")
    report_servers_model(fetch_status(ready, brief=True), reporter)
    # Deleting a chat here can't reach that machine's disk, so nothing of it is written there.
    return ServerResponder(RemoteResponder(ready, chosen_sampling(options)), ready, may_use_disk=False)
