"""Errors that are the user's to fix. Each says what happened and what to do next, and is shown without a traceback."""


class StrataError(Exception):
    """Something that Strata can't do, with the reason in words fit to show a user."""


class RequestError(StrataError):
    """A request that would fail however often it was sent."""


class ContextOverflowError(RequestError):
    """A prompt that leaves no room for a reply."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens = tokens
        self.limit = limit

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens:,} tokens, and the context of {self.limit:,} must also hold the reply.\n"
            "Shorten the prompt, or raise --max-context."
        )


class EngineError(StrataError):
    """The model's process could not start, or has died."""
