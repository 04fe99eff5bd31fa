"""One sequence to generate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from strata_cli.base.sampling import Sampling
from strata_cli.engine.output.parser import Parser

MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Thinking:
    """How to end the model's thinking for it."""

    budget: int | None
    wrap_up: str
    closings: tuple[str, ...]  # the markup that ends it the first time, the second time, and so on


@dataclass(frozen=True, order=True)
class Landmark:
    """A position at which a later prompt may diverge from this one. The next turn repeats it up to the last."""

    position: int  # the tokens before it
    weight: float = 0  # how likely that is. With none, it only makes a good place for a checkpoint that is due anyway.
    message: int = 0  # that it is in


@dataclass(frozen=True, kw_only=True)
class CacheScope:
    """Who may reuse what a request leaves in the prefix cache, and where that may be kept."""

    account: str = ""  # empty for the user who runs Strata, and for anyone who has the server's key
    salt: str = ""  # the client's cache_salt
    chat: str = ""  # the id of a saved chat, whose deletion deletes this too
    on_disk: bool = True


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None
    min_tokens: int = 0
    stops: Sequence[str] = ()
    turn_ends: Sequence[str] = ()  # matched as stops are, and reported as the end of the model's turn
    stop_tokens: Sequence[int] = ()  # outside the thinking, they end the reply as the model's own end tokens do
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give with each token's score
    score_prompt: bool = False
    parser: Callable[[], Parser] = Parser
    thinking: Thinking | None = None
    grammar: str | None = None  # in llguidance's Lark dialect. It applies once any thinking is over.
    call_grammar: str | None = None  # applies to each call that the parser sees open where `grammar` doesn't apply
    pictures: Sequence[Picture] = ()
    landmarks: Sequence[Landmark] = ()
    cache_scope: CacheScope = CacheScope()
    streamed: bool = True  # if not, events are sent all at once, which spares the client's process waking per token

    def __post_init__(self) -> None:
        if not self.prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if self.max_tokens is not None and self.max_tokens < 0:
            raise RequestError(f"max_tokens must be 0 or more, not {self.max_tokens}.")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise RequestError(f"A request can have {MAX_STOPS} stop strings, of up to {MAX_STOP_LENGTH:,} characters.")
        if len(self.stop_tokens) > MAX_STOPS:
            raise RequestError(f"A request can have {MAX_STOPS} stop_token_ids.")
        if not 0 <= (self.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise RequestError(f"The number of top log-probabilities must be from 0 to {MAX_TOP_LOGPROBS}.")
