"""The requests that the server has taken on, and the bound on them."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

from strata_cli.base.text import format_size
from strata_cli.server.errors import ApiError

# Small and large requests each have memory of their own, so that a few huge ones can't shut the rest out.
SMALL_REQUEST_BYTES = 10**6
SMALL_REQUESTS_LIMIT = 250 * 10**6
LARGE_REQUESTS_LIMIT = 10**9  # not counting the largest, so that any request within the limits on a body can get in

# Estimates of what a request holds, in this process and in the engine's.
_BYTES_PER_REQUEST = 50_000
_BYTES_PER_SEQUENCE = 50_000
_BYTES_PER_TOKEN = 80  # a Python integer in a list, on each side
_BYTES_PER_VECTOR_VALUE = 56  # as computed, as scaled, and twice as text
_BYTES_PER_BODY_BYTE = 4  # as it came, as text, as values, and as the engine's copy of any pictures


class Stage(StrEnum):
    ARRIVING = "arriving"
    AWAITING_MODEL = "awaiting model"
    PREPARING = "preparing"
    QUEUED = "queued"
    RUNNING = "running"
    SENDING = "sending"


@dataclass(eq=False)
class OpenRequest:
    """One HTTP request, from its headers to the end of its reply. It holds none of the request's text."""

    api: str
    account: str
    model: str = ""  # the pack's name, once that is known
    stage: Stage = Stage.ARRIVING
    arrived_at: float = field(default_factory=time.perf_counter)
    body_bytes: int = 0
    prompt_tokens: int = 0
    vector_values: int = 0  # in the reply of an encoder
    sequences: int = 0  # that run or wait. A request counts as one until it has been prepared.

    def estimate_bytes(self) -> int:
        body, prompts = _BYTES_PER_BODY_BYTE * self.body_bytes, _BYTES_PER_TOKEN * self.prompt_tokens
        vectors = _BYTES_PER_VECTOR_VALUE * self.vector_values
        return _BYTES_PER_REQUEST + _BYTES_PER_SEQUENCE * self.sequences + body + prompts + vectors


class RequestQueue:
    """For the event loop's thread alone."""

    def __init__(self, most_waiting: int | None) -> None:
        self._most_waiting = most_waiting
        self._small: dict[OpenRequest, int] = {}  # the bytes that each holds
        self._large: dict[OpenRequest, int] = {}

    @property
    def held_bytes(self) -> int:
        return sum(self._small.values()) + sum(self._large.values())

    def requests(self) -> list[OpenRequest]:
        """Oldest first."""
        return sorted([*self._small, *self._large], key=lambda request: request.arrived_at)

    def hold(self, request: OpenRequest) -> None:
        """Call it as a request comes and whenever it has grown. If it doesn't fit, it is dropped with a 429."""
        self.release(request)
        size = request.estimate_bytes()
        if size <= SMALL_REQUEST_BYTES:
            group, limit = self._small, SMALL_REQUESTS_LIMIT
            total = size + sum(group.values())
        else:
            group, limit = self._large, LARGE_REQUESTS_LIMIT
            sizes = [size, *group.values()]
            total = sum(sizes) - max(sizes)
        if total > limit:
            cause = f"requests like this one hold all of the {format_size(limit)} that they may"
            raise ApiError(429, f"The queue is full: {cause}. Try again shortly, or send fewer at once.")
        group[request] = size

    def check_length(self, request: OpenRequest, slots: int) -> None:
        """The bound that --queue sets. A batch gets in whole if there is room for one of its sequences."""
        if self._most_waiting is None:
            return
        others = sum(each.sequences for each in (*self._small, *self._large) if each is not request)
        if others >= slots + self._most_waiting:
            raise ApiError(429, "The queue is full. Try again shortly, or raise the server's --queue.")

    def release(self, request: OpenRequest) -> None:
        self._small.pop(request, None)
        self._large.pop(request, None)
