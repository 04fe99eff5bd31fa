"""A chat as the user sees it."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from strata_cli.base.errors import StrataError
from strata_cli.base.pictures import Picture
from strata_cli.base.text import format_size
from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn
from strata_cli.engine.types.events import CallArguments, CallStart, Event, Finish, FinishReason, Reasoning, Text
from strata_cli.engine.types.request import CacheScope
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.preferences import Preferences

_UNKNOWN_MODEL = "Assistant"


def new_chat_id() -> str:
    return uuid.uuid4().hex


def headline(text: str, length: int = 80) -> str:
    return " ".join(text.lstrip()[: length + 120].split())[:length]


def describe_call(call: ToolCall) -> str:
    """In a line or two."""
    return f"{headline(call.name)} {headline(call.arguments, 200)}{'…' if len(call.arguments) > 200 else ''}"


@dataclass(eq=False)
class Entry:
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    ending: FinishReason | None = None  # a reply has none while it is written, or if the program died meanwhile
    attachments: Sequence[Attachment] = ()
    model: str = ""  # that wrote a reply. Chats that were saved in version 1 know it only for their last one.
    number: int = 0  # in its chat, from 1, in the order of writing; 0 until it joins one
    parent: int = 0  # the number of the entry that it follows; 0 for a first message
    calls: Sequence[ToolCall] = ()  # that a reply wrote, whole or not
    tool: str = ""  # of the call that a tool's entry answers
    call_id: str = ""
    failed: bool = False  # the call failed, was refused or was stopped, and the text says which

    @property
    def author(self) -> str:
        if self.role == "tool":
            return f"Tool {headline(self.tool)}"
        return "You" if self.role == "user" else self.model or _UNKNOWN_MODEL

    @property
    def runnable_calls(self) -> Sequence[ToolCall]:
        """Those of a reply that was cut are shown, but never run or sent: it may have meant to write more."""
        return self.calls if self.ending is FinishReason.TOOL_CALLS else ()

    @property
    def is_sent(self) -> bool:
        return bool(self.text or self.attachments or self.runnable_calls or self.role == "tool")

    def describe_result(self) -> str:
        """A tool's entry in one line."""
        if self.failed:
            return f"{headline(self.tool)} failed: {headline(self.text, 300)}"
        return f"{headline(self.tool)} returned {format_size(len(self.text.encode()))}: {headline(self.text, 50)}"

    def credit(self, model: str) -> None:
        """Records who writes this reply: "a", or "a, then b" if b continues it. Call it before the model starts."""
        if not self.text and not self.reasoning:
            self.model = model
        elif self.author.rpartition(", then ")[2] != model:
            self.model = f"{self.author}, then {model}"

    def absorb(self, event: Event) -> None:
        if isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Reasoning):
            self.reasoning += event.text
        elif isinstance(event, CallStart):
            self.calls = [*self.calls, ToolCall(event.name, "", f"call_{self.number}_{len(self.calls) + 1}")]
        elif isinstance(event, CallArguments):
            *earlier, call = self.calls
            self.calls = [*earlier, replace(call, arguments=call.arguments + event.text)]
        elif isinstance(event, Finish):
            self.ending = event.reason

    def message(self) -> Message:
        """The pictures come first, then the files, then what was typed."""
        parts = [*(attachment.as_sent() for attachment in self.attachments), self.text]
        pictures = [part for part in parts if isinstance(part, Picture)]
        text = "\n\n".join(part for part in parts if isinstance(part, str) and part)
        return Message(self.role, [*pictures, text], self.reasoning, self.runnable_calls, self.call_id)


def unanswered_calls(entries: Sequence[Entry]) -> Sequence[ToolCall]:
    """The calls of the last reply that have no result yet, if only results follow it. They are run in order."""
    for results, entry in enumerate(reversed(entries)):
        if entry.role != "tool":
            return entry.runnable_calls[results:]
    return ()


@dataclass
class Chat:
    """A tree of entries, which forks where a message was edited or answered again. Each path is one version."""

    model: str = ""
    preferences: Preferences = field(default_factory=Preferences)
    entries: list[Entry] = field(default_factory=list)  # the version that is shown and sent; `adopt` changes it
    id: str = field(default_factory=new_chat_id)
    revision: int = 0  # how many times it has been saved
    former_ids: tuple[str, ...] = ()  # of the chats that it split from, under which some of its turns were cached
    tree: dict[int, Entry] = field(default_factory=dict)  # the entries of every version, in the order of their numbers

    def __post_init__(self) -> None:
        self.adopt(self.entries)

    @property
    def title(self) -> str:
        return headline(self.entries[0].text) if self.entries else ""

    @property
    def cache_ids(self) -> tuple[str, ...]:
        return (*self.former_ids, self.id)

    @property
    def is_amid_calls(self) -> bool:
        """Whether it ends in a call or a result, which the model has yet to answer."""
        return any(last.role == "tool" or last.runnable_calls for last in self.entries[-1:])

    def adopt(self, entries: list[Entry]) -> None:
        """Makes these the present version. The entries that they replace stay in the tree."""
        parent = 0
        for entry in entries:
            if not entry.number:
                entry.number, entry.parent = next(reversed(self.tree), 0) + 1, parent
                self.tree[entry.number] = entry
            parent = entry.number
        self.entries = entries

    def begin_reply(self, entries: list[Entry], model: str) -> Entry:
        """Adopts `entries` once a model has accepted them. Returns the reply that it writes or continues."""
        self.model, self.preferences = model, replace(self.preferences, first_entry=self.first_sent(entries))
        self.adopt(entries if entries[-1].role == "assistant" else [*entries, Entry("assistant")])
        reply = self.entries[-1]
        reply.credit(model)
        reply.ending, reply.calls = None, ()  # a reply goes on from its text, so it writes a cut call again
        return reply

    def questions(self) -> list[Entry]:
        """The user's messages. Raises StrataError if there are none."""
        if not self.entries:
            raise StrataError("There are no messages yet.")
        return [entry for entry in self.entries if entry.role == "user"]

    def path_to(self, number: int) -> list[Entry]:
        path = []
        while number:
            path.append(self.tree[number])
            number = path[-1].parent
        return path[::-1]

    def children(self) -> dict[int, list[Entry]]:
        """The entries that follow each number."""
        children = defaultdict(list)
        for entry in self.tree.values():
            children[entry.parent].append(entry)
        return dict(children)

    def versions(self) -> list[Entry]:
        """The last entry of each version of the chat, oldest first."""
        children = self.children()
        return [entry for entry in self.tree.values() if entry.number not in children]

    def drop_version(self, last: Entry) -> None:
        """Removes the entries that no other version has. It must not be the present one."""
        children = self.children()
        for entry in reversed(self.path_to(last.number)):
            del self.tree[entry.number]
            if len(children[entry.parent]) > 1:
                break

    def turn(self, entries: Sequence[Entry], tools: Sequence[Tool], *, is_saved: bool) -> Turn:
        """If the last of `entries` is a reply, the turn continues it.

        A chat that is not saved can't be found and deleted, so it stays out of the prefix cache's files too.
        """
        wishes = self.preferences
        sent = [entry for entry in entries[self.first_sent(entries) :] if entry.is_sent]
        system = [Message("system", [wishes.system])] if wishes.system else []
        return Turn(
            messages=[*system, *(entry.message() for entry in sent)],
            continues=sent[-1].role == "assistant",
            tools=tools,
            effort=wishes.effort,
            max_tokens=wishes.max_tokens,
            stops=wishes.stops,
            sampling=wishes.sampling,
            cache_scope=CacheScope(chat=self.id, on_disk=is_saved),
        )

    def first_sent(self, entries: Sequence[Entry]) -> int:
        """The index of the first entry to send.

        It is a question, so a trim never parts a result from its call, nor leaves out what is being answered.
        """
        questions = [index for index, entry in enumerate(entries) if entry.role == "user"] or [0]
        return next((index for index in questions if index >= self.preferences.first_entry), questions[-1])
