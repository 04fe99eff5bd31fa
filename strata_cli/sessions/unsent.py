"""What goes with the next message, besides its text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatch

from strata_cli.base.errors import StrataError
from strata_cli.sessions.attachments import Attachment
from strata_cli.sessions.responder import Responder
from strata_cli.sessions.saved_chat import Chat, Entry


def with_tokens(files: Sequence[Attachment], responder: Responder, check_in: Callable[[], None]) -> list[Attachment]:
    """The files with their token counts. Raises StrataError if they would fill the context by themselves."""
    template_tokens = responder.count_tokens(".") - 1
    counted, total = [], template_tokens
    for file in files:
        check_in()
        tokens = responder.count_tokens(file.as_sent()) - template_tokens
        counted.append(replace(file, tokens=tokens))
        total += tokens
    if total >= responder.context:
        raise StrataError(
            f"Nothing was attached: the prompt would have {total:,} tokens, in a context of {responder.context:,}.\n"
            "Attach less, or start again with a larger --max-context."
        )
    return counted


class UnsentMessage:
    def __init__(self, attachments: Sequence[Attachment] = ()) -> None:
        self.attachments = list(attachments)
        self._edited: Entry | None = None  # the message that the next one replaces

    @property
    def is_editing(self) -> bool:
        return self._edited is not None

    def attach(self, files: Sequence[Attachment]) -> None:
        """A file that is already attached is not sent twice."""
        self.attachments += [file for file in files if file not in self.attachments]

    def detach(self, choice: str) -> list[Attachment]:
        """Takes a number in the list, a name or a pattern; or nothing, for all. Returns what it removed."""
        if not self.attachments:
            raise StrataError("Nothing is attached.")
        numbered = {str(number): [file] for number, file in enumerate(self.attachments, 1)}
        named = [file for file in self.attachments if file.name == choice or fnmatch(file.name, choice)]
        removed = numbered.get(choice) or named or (self.attachments if choice in ("", "all") else [])
        if not removed:
            raise StrataError(f"{choice} is not attached. /detach takes a number, a name, a pattern, or nothing.")
        self.remove(removed)
        return removed

    def remove(self, files: Sequence[Attachment]) -> None:
        self.attachments = [file for file in self.attachments if file not in files]

    def edit(self, message: Entry) -> None:
        """Makes the next message replace this one. Its attachments join this one's, and can be detached."""
        self.stop_editing()
        self._edited, self.attachments = message, [*message.attachments, *self.attachments]

    def stop_editing(self) -> None:
        if self._edited:
            self.remove(self._edited.attachments)
        self._edited = None

    def entries(self, chat: Chat, text: str) -> list[Entry]:
        """The chat as it will be if the message is accepted."""
        earlier = chat.path_to(self._edited.parent) if self._edited else chat.entries
        return [*earlier, Entry("user", text, attachments=list(self.attachments))]
