"""The settings of one chat."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.sampling import Sampling
from strata_cli.chat.conversation import EFFORTS
from strata_cli.engine.types.request import Request


@dataclass(frozen=True)
class Preferences:
    system: str = ""
    effort: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    first_entry: int = 0  # earlier ones are no longer sent, at the user's wish

    @property
    def sampling(self) -> Sampling:
        names = ("temperature", "top_p", "top_k", "min_p", "repeat_penalty", "seed")
        return Sampling(**{name: getattr(self, name) for name in names})

    def describe_trim(self) -> str:
        return f"The first {self.first_entry:,} messages are trimmed, and no longer sent to the model."

    def describe_settings(self) -> str:
        """A reminder of the settings that are not defaults, shown when a chat is opened. Empty if there are none."""
        values = asdict(self)
        del values["first_entry"]
        if len(self.system) > 60:
            values["system"] = self.system[:60] + "…"
        chosen = {name: value for name, value in values.items() if value not in (None, "", ())}
        listed = ", ".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in chosen.items())
        return f"This chat's settings: {listed}." if listed else ""

    def changed(self, **changes: Any) -> "Preferences":
        """Raises RequestError for a value that a request would be refused for."""
        new = replace(self, **changes)
        if new.effort not in (None, *EFFORTS):
            raise RequestError(f"The thinking level must be one of: {', '.join(EFFORTS)}.")
        Request(prompt=[0], max_tokens=new.max_tokens, stops=new.stops, sampling=new.sampling)
        return new
