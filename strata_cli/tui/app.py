"""`strata chat` on a terminal."""

import asyncio
import gc
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.pictures import Picture
from strata_cli.base.text import printable
from strata_cli.engine.types.events import Finish, FinishReason
from strata_cli.packs.packer import ChoiceNeededError
from strata_cli.packs.sources import Source
from strata_cli.packs.store import Store
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.responder import Responder
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.tui import slash
from strata_cli.tui.composer import Composer
from strata_cli.tui.dialogs import Confirm, ModelChooser
from strata_cli.tui.history_view import HistoryView
from strata_cli.tui.pace import LONGEST_FRAME, SHORTEST_FRAME, Pace
from strata_cli.tui.session import PendingReply, Saver, open_responder
from strata_cli.tui.status import AbandonedError, Meter, ScreenReporter, StatusLine
from strata_cli.tui.threads import in_thread

_WAYS_ON = "/trim leaves out the older half of the chat, /new starts afresh, and --max-context makes more room."


@dataclass(frozen=True)
class Launch:
    model: str | None
    options: EngineOptions
    preferences: Mapping[str, Any] = field(default_factory=dict)
    pictures: Sequence[Picture] = ()
    resume: bool = False


class ChatApp(App[None]):
    CSS_PATH = "chat.tcss"
    TITLE = "Strata"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop"),
        Binding("ctrl+c", "interrupt"),
        Binding("ctrl+t", "toggle_thinking"),
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
    ]

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._launch = launch
        self.store = ChatStore()
        self.chat = (self.store.latest() if launch.resume else None) or Chat()
        self.chat.preferences = self.chat.preferences.changed(**launch.preferences)
        self.responder: Responder | None = None
        self.pictures, self.files = list(launch.pictures), list[str]()  # for the next message
        self.editing: int | None = None  # the entry that the next message replaces
        self.history, self.status = HistoryView(), StatusLine()
        self.composer, self._hints = Composer(slash.completions), Static(markup=False, id="hints")
        self._saver = Saver(self.store, lambda text: self.tell(text, problem=True))
        self._loading: ScreenReporter | None = None
        self._pending: PendingReply | None = None
        self._awaiting = ScreenReporter(self.status, self)  # of the pending reply's wait for a model
        self._answering = False

    def compose(self) -> ComposeResult:
        yield from (self.history, self._hints, self.composer, self.status)

    def on_mount(self) -> None:
        self.composer.focus()
        self.open_chat(self.chat)
        self.set_interval(LONGEST_FRAME, self.status.catch_up)
        store = Store()
        model = self._launch.model or self.chat.packed_model()
        self.load_model(model, choose=not model and store.last_used_name() not in store.names())

    def on_unmount(self) -> None:
        if self._loading:
            self._loading.abandoned = True
        if self._pending:
            self._pending.cancel()
            self._saver.save(self.chat, len(self.chat.entries) - 1)
        self._release_responder()
        self.store.close()

    @property
    def busy(self) -> bool:
        return self._answering or self._loading is not None

    def tell(self, text: str, *, problem: bool = False) -> None:
        """From any thread, as is `ask`."""
        self.call_later(self.history.note, text, problem=problem)

    def ask(self, question: str) -> Future[bool]:
        answer: Future[bool] = Future()
        self.call_later(self.push_screen, Confirm(question), answer.set_result)
        return answer

    def prefer(self, **changes: Any) -> None:
        self.chat.preferences = self.chat.preferences.changed(**changes)
        self._saver.save(self.chat, len(self.chat.entries))

    def last_message(self) -> int:
        """The index of the user's last message."""
        for index in reversed(range(len(self.chat.entries))):
            if self.chat.entries[index].role == "user":
                return index
        raise StrataError("There are no messages yet.")

    def open_chat(self, chat: Chat) -> None:
        self.chat, self.editing = chat, None
        self.composer.sent = [entry.text for entry in chat.entries if entry.role == "user"]
        self.status.finish, self.status.used, self.status.speed = None, 0, 0
        self.history.clear()
        self.history.show(chat.entries)

    def _release_responder(self) -> None:
        responder, self.responder = self.responder, None
        if responder:
            responder.close()

    @work
    async def load_model(self, reference: str | None, *, choose: bool = False, sizes: Sequence[Source] = ()) -> None:
        if choose and not (reference := await self.push_screen_wait(ModelChooser(self._launch.options, sizes))):
            return
        reporter = self._loading = ScreenReporter(self.status, self)
        try:
            self.responder = await in_thread(
                lambda: open_responder(reference, self._launch.options, reporter, self._release_responder)
            )
        except ChoiceNeededError as choice:
            self.load_model(None, choose=True, sizes=choice.sources)
        except AbandonedError:
            self.tell("Stopped. A download goes on from where it was when you next choose that model.")
        except (StrataError, OSError) as error:
            self.tell(str(error), problem=True)
        finally:
            gc.collect()
            gc.freeze()  # or a full collection would go over all that is loaded, in the middle of a reply
            self._loading = None
            self.status.model = self.responder.name if self.responder else ""
            self.status.context = self.responder.context if self.responder else 0

    def on_text_area_changed(self) -> None:
        hints = slash.hints(self.composer.text[:500])
        if hints or self._hints.display:
            self._hints.update(printable("\n".join(hints)))
            self._hints.display = bool(hints)

    @work
    async def on_composer_submitted(self, event: Composer.Submitted) -> None:
        still_busy = StrataError("Wait for the model, or press Esc to stop it.")
        try:
            if slash.is_command(event.text):
                command, argument = slash.find_command(event.text)
                if command.needs_idle and self.busy:
                    raise still_busy
                if said := await command.action(self, argument):
                    self.history.note(said)
            elif self._answering:
                self.composer.put(event.text)
                raise still_busy
            else:
                self._send(event.text[1:] if event.text.startswith("//") else event.text)
        except (StrataError, OSError) as error:
            self.history.note(str(error), problem=True)

    def _send(self, text: str) -> None:
        entries = self.chat.entries
        pictures = [*(entries[self.editing].pictures if self.editing is not None else ()), *self.pictures]
        self.answer(
            [*entries[: self.editing], Entry("user", "\n\n".join([*self.files, text]), pictures=pictures)], typed=text
        )

    def answer(self, entries: list[Entry], *, typed: str | None = None) -> None:
        """Makes `entries` the chat, once the model has accepted them, and has it reply or go on with its reply."""
        self._answering = True
        self.run_worker(self._answer(entries, typed))

    async def _answer(self, entries: list[Entry], typed: str | None) -> None:
        try:
            await self._reply(entries, await self._start(entries), from_composer=typed is not None)
        except (StrataError, AbandonedError) as error:
            if typed is not None and not self.composer.text:
                self.composer.put(typed)
            first_line = str(error).partition("\n")[0]
            full = isinstance(error, ContextOverflowError)
            if isinstance(error, StrataError):
                self.history.note(f"{first_line} Nothing was sent.\n{_WAYS_ON}" if full else str(error), problem=True)
        finally:
            self._pending, self._answering = None, False
            self.status.replying, self.status.task_shown = False, None
            self.status.catch_up()

    async def _start(self, entries: list[Entry]) -> PendingReply:
        while self._loading:
            await asyncio.sleep(SHORTEST_FRAME)
        if not self.responder:
            raise StrataError("No model is loaded. /model picks one.")
        last_message = max(index for index, entry in enumerate(entries) if entry.role == "user")
        wishes = replace(self.chat.preferences, first_entry=min(self.chat.preferences.first_entry, last_message))
        self._pending = PendingReply(self.responder, replace(self.chat, entries=entries, preferences=wishes).turn())
        self._awaiting = ScreenReporter(self.status, self)
        await in_thread(partial(self._pending.start, self._awaiting))
        self.chat.model, self.chat.preferences = self.responder.name, wishes
        return self._pending

    async def _reply(self, entries: list[Entry], pending: PendingReply, *, from_composer: bool) -> None:
        self.chat.entries = entries = entries if entries[-1].role == "assistant" else [*entries, Entry("assistant")]
        entries[-1].ending, self.editing = None, None
        if from_composer:
            self.pictures, self.files = [], []
        self._saver.save(self.chat, len(entries) - 2)
        fetching = asyncio.ensure_future(in_thread(pending.fetch))
        self.history.show(entries)
        view = self.history.last_reply()
        assert view
        view.live = self.status.replying = True
        self.history.redraw(view)
        meter, pace = Meter(self.status), Pace()
        while view.live:
            await asyncio.wait([fetching], timeout=pace.next_frame())
            # A step that is under way can't be interrupted, so the screen doesn't wait for the engine to agree.
            for event in pending.take() + [Finish(FinishReason.CANCELLED)] * pending.cancelled:
                if view.live:
                    view.entry.absorb(event)
                    meter.note(event)
                    view.live = not isinstance(event, Finish)
            self.history.redraw(view)
            self._saver.save(self.chat, len(entries) - 1, only_if_due=view.live)
        if (finish := self.status.finish) and finish.reason is FinishReason.CONTEXT_FULL:
            self.history.note(f"The context is full, so the reply was cut.\n{_WAYS_ON}", problem=True)
        elif finish and finish.reason is FinishReason.FAILED:
            self.history.note(str(finish.detail), problem=True)

    def action_stop(self) -> None:
        if self._pending:
            self._awaiting.abandoned = True
            self._pending.cancel()
        elif self._loading:
            self._loading.abandoned = True
        elif self.editing is not None:
            self.editing = None
            self.composer.put("")

    def action_interrupt(self) -> None:
        if self.busy:
            self.action_stop()
        elif self.composer.text:
            self.composer.put("")
        else:
            self.exit()

    def action_toggle_thinking(self) -> None:
        self.history.toggle_thinking(self.history.last_reply())

    def action_page(self, step: int) -> None:
        (self.history.scroll_page_down if step > 0 else self.history.scroll_page_up)(animate=False)
