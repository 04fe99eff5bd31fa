"""The public Python API. Import it from `strata_cli`."""

from strata_cli._api.model import Model, open_model
from strata_cli._api.replies import Finish, Reply, Stream, ToolCall
from strata_cli.base.errors import StrataError
from strata_cli.engine.types.events import FinishReason

__all__ = ["Finish", "FinishReason", "Model", "Reply", "StrataError", "Stream", "ToolCall", "open_model"]
