"""The files that will go with the next message, shown above it."""

from collections.abc import Sequence

from textual.widgets import Static

from strata_cli.base.text import printable
from strata_cli.sessions.attachments import Attachment

_MOST_SHOWN = 5


def numbered(attachments: Sequence[Attachment]) -> list[str]:
    return [f"{number}. {attachment.describe()}" for number, attachment in enumerate(attachments, 1)]


class AttachmentList(Static):
    def __init__(self) -> None:
        super().__init__(markup=False)

    def show(self, attachments: Sequence[Attachment]) -> None:
        lines = ["Attached (/detach removes):", *numbered(attachments[:_MOST_SHOWN])]
        if len(attachments) > _MOST_SHOWN:
            lines.append(f"and {len(attachments) - _MOST_SHOWN} more, which /attach lists")
        self.update(printable("\n".join(lines)))
        self.display = bool(attachments)
