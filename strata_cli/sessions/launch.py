"""What `strata chat` was asked for, and the chat that it starts with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_cli.base.options import EngineOptions
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat
from strata_cli.sessions.system_prompt import configured_system_prompt


@dataclass(frozen=True)
class Launch:
    model: str | None
    options: EngineOptions
    preferences: Mapping[str, Any] = field(default_factory=dict)  # that flags have set
    attachments: Sequence[Attachment] = ()
    resume: bool = False

    def new_chat(self) -> Chat:
        system = "" if "system" in self.preferences else configured_system_prompt()
        return Chat(preferences=Preferences(system).changed(**self.preferences))

    def first_chat(self, store: ChatStore | None, tell: Callable[[str], None]) -> Chat:
        if not (store and self.resume):
            return self.new_chat()
        chat = store.latest()
        if not chat:
            tell("There is no saved chat to continue, so this is a new one.")
            return self.new_chat()
        chat.preferences = chat.preferences.changed(**self.preferences)
        if not self.model and not chat.packed_model():
            tell(f"This chat was with {chat.model}, which is no longer packed, so another model goes on with it.")
        return chat
