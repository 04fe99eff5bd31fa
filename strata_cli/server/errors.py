"""Failures, with their HTTP status. Their shape is OpenAI's, unless an API's adapter has an `error_body` of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.responses import JSONResponse

from strata_cli.base.errors import ContextOverflowError, RequestError, StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.text import encodable
from strata_cli.engine.process import ModelChangedError
from strata_cli.engine.types.events import Finish, FinishReason
from strata_cli.packs.names import UnavailableModelError

# By status: OpenAI's type and code.
_KINDS = {
    400: ("invalid_request_error", "invalid_request"),
    401: ("invalid_request_error", "invalid_api_key"),
    403: ("invalid_request_error", "forbidden"),
    404: ("invalid_request_error", "not_found"),
    405: ("invalid_request_error", "method_not_allowed"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    500: ("server_error", "server_error"),
    503: ("server_error", "server_error"),
}
_RETRY_AFTER_SECONDS = 2


@contextmanager
def refusing_failures() -> Iterator[None]:
    """For work that would fail the same way again, and so must not get a status that clients retry."""
    try:
        yield
    except UnavailableModelError:
        raise
    except StrataError as error:
        raise RequestError(str(error)) from None


class ApiError(Exception):
    def __init__(self, status: int, message: str, overflow: ContextOverflowError | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.overflow = status, encodable(message).replace("\n", " "), overflow

    @classmethod
    def of(cls, error: StrataError) -> "ApiError":
        if isinstance(error, UnavailableModelError):
            return cls(404, str(error))
        if isinstance(error, ModelChangedError):
            return cls(503, f"The model's file {error.path} has just changed. Ask again, and it is loaded afresh.")
        overflow = error if isinstance(error, ContextOverflowError) else None
        return cls(400 if isinstance(error, RequestError) else 500, str(error), overflow)

    @classmethod
    def no_such_pack(cls, name: str) -> "ApiError":
        return cls(404, f"The server has no pack called {name[:100]!r}. `strata models` lists them.")

    @classmethod
    def of_finish(cls, finish: Finish) -> "ApiError | None":
        if finish.reason is FinishReason.CANCELLED:
            return cls(503, "The server is shutting down, and this reply was cut short.")
        if finish.reason is FinishReason.FAILED:
            return cls(400 if finish.refused else 500, finish.detail or "The engine failed.")
        return None

    @property
    def code(self) -> str:
        return "context_length_exceeded" if self.overflow else _KINDS[self.status][1]

    def for_openai(self) -> Json:
        kind, message, sizes = _KINDS[self.status][0], self.message, {}
        if self.overflow:  # agents look for these very words, and then compact their history
            message = (
                f"This model's maximum context length is {self.overflow.limit} tokens, reply included. However, your "
                f"prompt has {self.overflow.tokens} tokens. Shorten it, or raise the server's --max-context."
            )
            sizes = {"n_prompt_tokens": self.overflow.tokens, "n_ctx": self.overflow.limit}  # llama-server's names
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code, **sizes}}

    def response(self, body: Json) -> JSONResponse:
        headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if self.status in (429, 503) else {}
        return JSONResponse(body, self.status, headers | ({"WWW-Authenticate": "Bearer"} if self.status == 401 else {}))
