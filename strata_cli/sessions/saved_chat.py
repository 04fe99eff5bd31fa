"""A chat as the user sees it: its entries and preferences, and the turn that they make."""

import uuid
from dataclasses import dataclass, field
from typing import Literal

from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Message, Turn
from strata_cli.engine.types.events import Event, Finish, FinishReason, Reasoning, Text
from strata_cli.packs.store import Store
from strata_cli.sessions.preferences import Preferences


@dataclass(eq=False)
class Entry:
    role: Literal["user", "assistant"]
    text: str = ""
    reasoning: str = ""
    ending: FinishReason | None = None  # a reply has none while it is written, or if the program died meanwhile
    pictures: list[Picture] = field(default_factory=list)

    def absorb(self, event: Event) -> None:
        if isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Reasoning):
            self.reasoning += event.text
        elif isinstance(event, Finish):
            self.ending = event.reason


@dataclass(eq=False)
class Chat:
    model: str = ""
    preferences: Preferences = field(default_factory=Preferences)
    entries: list[Entry] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    revision: int = 0  # how many times it has been saved

    @property
    def title(self) -> str:
        return " ".join(self.entries[0].text[:200].split())[:80] if self.entries else ""

    def packed_model(self) -> str | None:
        return self.model if self.model in Store().names() else None

    def turn(self) -> Turn:
        """If the last entry is a reply, the turn continues it."""
        wishes = self.preferences
        entries = [entry for entry in self.entries[wishes.first_entry :] if entry.text or entry.pictures]
        messages = [Message(entry.role, [*entry.pictures, entry.text], entry.reasoning) for entry in entries]
        return Turn(
            messages=[Message("system", [wishes.system]), *messages],
            continues=bool(entries) and entries[-1].role == "assistant",
            effort=wishes.effort,
            max_tokens=wishes.max_tokens,
            stops=wishes.stops,
            sampling=wishes.sampling,
        )

    def markdown(self) -> str:
        sections = [
            f"# {self.title}",
            *([f"## System\n\n{self.preferences.system}"] if self.preferences.system else []),
        ]
        for entry in self.entries:
            sections.append("## You" if entry.role == "user" else f"## {self.model}")
            sections += ["*(a picture)*"] * len(entry.pictures)
            if entry.reasoning:
                sections.append("\n".join(f"> {line}".rstrip() for line in entry.reasoning.split("\n")))
            sections.append(entry.text)
        return "\n\n".join(sections) + "\n"
