"""Runs large mixture-of-experts GGUF models on an ordinary PC.

The names in `__all__` are the whole public API. Every submodule is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strata_cli._api import Finish, FinishReason, Model, Reply, StrataError, Stream, ToolCall, open_model

__version__ = "0.3.0"
__all__ = ["Finish", "FinishReason", "Model", "Reply", "StrataError", "Stream", "ToolCall", "open_model"]


def __getattr__(name: str) -> Any:
    # On demand, so that `strata --help` and the set-up script don't need the dependencies.
    if name in __all__:
        return getattr(import_module("strata_cli._api"), name)
    raise AttributeError(f"module 'strata_cli' has no attribute {name!r}")
