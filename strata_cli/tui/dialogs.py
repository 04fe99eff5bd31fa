"""Screens that ask the user to choose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.text import format_size, printable
from strata_cli.llama.parent.isolated import find_machine, quantize
from strata_cli.packs.packer import Packer
from strata_cli.packs.sources import Source
from strata_cli.planning.advice import Suggestion, Survey, best_suggestion, catalogue_suggestions
from strata_cli.tui.composer import LineInput
from strata_cli.tui.threads import in_thread

_MOST_LISTED = 200


def _option(identity: str, title: str, detail: str, *, disabled: bool = False) -> Option:
    return Option(Content.assemble(printable(title), "\n", (printable(f"  {detail}"), "dim")), identity, disabled)


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog"):
            yield Label(printable(self._question), markup=False)
            yield Label("y: yes    n: no", classes="keys")


class _Chooser(ModalScreen[str | None]):
    """A line to type in, over a list that the arrow keys move through."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss(None)"), ("up", "move(-1)"), ("down", "move(1)")]

    def __init__(self, title: str, placeholder: str, keys: str) -> None:
        super().__init__()
        self._title = Label(title, markup=False)
        self._input = LineInput(placeholder=placeholder)
        self._options = OptionList()
        self._options.can_focus = False
        self._keys = keys

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog"):
            yield from (self._title, self._input, self._options, Label(self._keys, classes="keys"))

    @property
    def _highlighted(self) -> str | None:
        return self._options.highlighted_option.id if self._options.highlighted_option else None

    def action_move(self, step: int) -> None:
        (self._options.action_cursor_down if step > 0 else self._options.action_cursor_up)()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option.id)


@dataclass(frozen=True)
class Choice:
    id: str
    title: str
    detail: str


class SearchChooser(_Chooser):
    """Lists what `search(text, most)` finds for the typed text. It asks for one extra, to learn if there are more."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+d", "delete", priority=True)]

    def __init__(
        self,
        title: str,
        search: Callable[[str, int], Sequence[Choice]],
        text: str = "",
        *,
        deletion: tuple[str, Callable[[str], None]] | None = None,
    ) -> None:
        """`deletion` is the question that Ctrl+D asks, and what a yes does."""
        delete_key = "Ctrl+D: delete    " if deletion else ""
        super().__init__(title, "Search", f"Enter: choose    {delete_key}Esc: back")
        self._heading, self._search, self._deletion = title, search, deletion
        self._searched = text

    def on_mount(self) -> None:
        self._input.value = self._searched
        self._list()

    def _list(self) -> None:
        self._searched = self._input.value
        found = self._search(self._searched, _MOST_LISTED + 1)
        more = f": the newest {_MOST_LISTED}. Search to find the others." if len(found) > _MOST_LISTED else ""
        self._title.update(self._heading + more)
        self._options.set_options(_option(each.id, each.title, each.detail) for each in found[:_MOST_LISTED])
        self._options.action_first()

    def on_input_changed(self) -> None:
        if self._input.value != self._searched:  # keys that came during a search share the next one
            self._list()

    def on_input_submitted(self) -> None:
        self.dismiss(self._highlighted)

    @work
    async def action_delete(self) -> None:
        identity = self._highlighted
        if not identity or not self._deletion:
            return
        question, delete = self._deletion
        agreed: bool = await self.app.push_screen_wait(Confirm(question))
        if agreed:
            delete(identity)
            self._list()


def pack_chooser(url: str, packs: Sequence[str]) -> SearchChooser:
    """Lists the packs of the server that --server names."""

    def search(text: str, most: int) -> list[Choice]:
        return [Choice(name, name, f"on {url}") for name in packs if text.strip().lower() in name.lower()][:most]

    return SearchChooser("Choose a model", search)


class ModelChooser(_Chooser):
    """Lists the packs and the catalogue, or else the sizes of one repository."""

    def __init__(self, options: EngineOptions, sizes: Sequence[Source] = ()) -> None:
        super().__init__(
            "Choose a model", "Or type a short name, a .gguf path or org/repo", "Enter: choose    Esc: back"
        )
        self._engine_options, self._sizes = options, sizes
        self._packer = Packer(quantize, Reporter())

    def on_mount(self) -> None:
        for pack in () if self._sizes else self._packer.store.readable():
            if pack.manifest.role == "chat":
                self._options.add_option(_option(pack.name, pack.name, f"packed, {format_size(pack.size)}"))
        self._options.action_first()
        self._add_suggestions()

    def _find_suggestions(self) -> list[Suggestion]:
        survey = Survey(find_machine(self._engine_options.rpc), self._engine_options)
        return survey.suggestions(self._sizes) if self._sizes else catalogue_suggestions(self._packer, survey)

    @work
    async def _add_suggestions(self) -> None:
        self._title.update("Choose a model (asking the Hub what would fit…)")
        try:
            suggestions = await in_thread(self._find_suggestions)
        except StrataError as error:
            self._title.update(printable(f"Choose a model\n{error}"))
            return
        self._title.update("Choose a model")
        for suggestion in suggestions:
            title = ": ".join(filter(None, (suggestion.short_name, suggestion.reference)))
            if suggestion is best_suggestion(suggestions):
                title += " (recommended)"
            detail = (
                f"download {suggestion.download}; {suggestion.placement}" if suggestion.runs else suggestion.placement
            )
            self._options.add_option(_option(suggestion.reference, title, detail, disabled=not suggestion.runs))
        if self._highlighted is None:
            self._options.action_first()

    def on_input_submitted(self) -> None:
        if choice := self._input.value.strip() or self._highlighted:
            self.dismiss(choice)
