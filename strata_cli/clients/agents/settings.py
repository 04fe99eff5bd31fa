"""What every client's settings share. None of them asks the server for its context size, so each is told."""

from strata_cli.clients.registry import RunningServer

TIMEOUT_SECONDS = 3600  # a long prompt on a CPU takes far longer than clients expect
TIMEOUT_MS = TIMEOUT_SECONDS * 1000


def api_key(server: RunningServer) -> str:
    return server.api_key or "none"  # clients refuse to start without one


def reply_room(server: RunningServer) -> int:
    return min(32_000, server.context // 4)


def modalities(server: RunningServer) -> list[str]:
    return ["text", "image"] if server.sees_pictures else ["text"]
