"""What `strata chat` was asked for, and the chat that it starts with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_cli.base.options import EngineOptions
from strata_cli.packs.names import renamed_to
from strata_cli.packs.store import Store
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.preferences import Preferences
from strata_cli.sessions.saved_chat import Chat
from strata_cli.sessions.system_prompt import configured_system_prompt
from strata_cli.sessions.tools.toolbox import ToolSettings


@dataclass(frozen=True)
class Launch:
    model: str | None
    options: EngineOptions
    preferences: Mapping[str, Any] = field(default_factory=dict)  # that flags have set
    attachments: Sequence[Attachment] = ()
    resume: bool = False
    tools: ToolSettings = ToolSettings()
    server_packs: Sequence[str] | None = None  # with --server, in place of this machine's

    def pack_names(self) -> Sequence[str]:
        if self.server_packs is not None:
            return self.server_packs
        store = Store()
        encoders = {pack.name for pack in store.readable() if pack.manifest.role != "chat"}
        return [name for name in store.names() if name not in encoders]

    def first_model(self, chat: Chat) -> str | None:
        """None leaves the choice to whoever has the models."""
        if self.model or chat.model in self.pack_names():
            return self.model or chat.model
        return renamed_to(chat.model, Store()) if self.server_packs is None else None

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
        if not self.first_model(chat):
            where = "no longer packed" if self.server_packs is None else "not on this server"
            tell(f"This chat was with {chat.model}, which is {where}, so another model goes on with it.")
        return chat
