"""`strata chat` on a terminal."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.text import printable
from strata_cli.packs.packer import ChoiceNeededError
from strata_cli.packs.sources import Source
from strata_cli.packs.store import Store
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.deletion import forget_cached
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import Responder, report_unsent_pictures
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.sessions.saver import Saver
from strata_cli.sessions.unsent import UnsentMessage
from strata_cli.tui import slash
from strata_cli.tui.attachment_list import AttachmentList
from strata_cli.tui.composer import Composer
from strata_cli.tui.dialogs import Confirm, ModelChooser
from strata_cli.tui.history_view import HistoryView
from strata_cli.tui.pace import LONGEST_FRAME, SHORTEST_FRAME
from strata_cli.tui.replying import WAYS_TO_ROOM, follow_reply
from strata_cli.tui.session import PendingReply, open_responder
from strata_cli.tui.status import AbandonedError, ScreenReporter, StatusLine
from strata_cli.tui.threads import in_thread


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
        self._launch, self._first_notes = launch, list[str]()
        self.store = ChatStore()
        self.chat = launch.first_chat(self.store, self._first_notes.append)
        self.unsent = UnsentMessage(launch.attachments)
        self.responder: Responder | None = None
        self.history, self.status, self._attached = HistoryView(), StatusLine(), AttachmentList()
        self.composer, self._hints = Composer(slash.completions), Static(markup=False, id="hints")
        self._saver = Saver(self.store, lambda text: self.tell(text, problem=True))
        self.attaching: ScreenReporter | None = None
        self._loading: ScreenReporter | None = None
        self._pending: PendingReply | None = None
        self._awaiting = ScreenReporter(self.status, self)  # of the pending reply's wait for a model
        self._answering = False

    def compose(self) -> ComposeResult:
        yield from (self.history, self._hints, self._attached, self.composer, self.status)

    def on_mount(self) -> None:
        self.composer.focus()
        self.open_chat(self.chat)
        for note in self._first_notes:
            self.history.note(note)
        self.set_interval(LONGEST_FRAME, self.status.catch_up)
        store = Store()
        model = self._launch.model or self.chat.packed_model()
        self.load_model(model, choose=not model and store.last_used_name() not in store.names())

    def on_unmount(self) -> None:
        if self._loading:
            self._loading.abandoned = True
        if self._pending:
            self._pending.cancel()
            try:
                self._saver.save(self.chat)
            except ChatDeletedError:
                forget_cached(self.chat.cache_ids)
        self._release_responder()
        self.store.close()

    @property
    def busy(self) -> bool:
        return self._answering or self._loading is not None or self.attaching is not None

    def tell(self, text: str, *, problem: bool = False) -> None:
        """Shows a note. Like `ask`, it may be called from any thread."""
        self.call_later(self.history.note, text, problem=problem)

    def ask(self, question: str) -> Future[bool]:
        answer: Future[bool] = Future()
        self.call_later(self.push_screen, Confirm(question), answer.set_result)
        return answer

    def prefer(self, **changes: Any) -> None:
        self.chat.preferences = self.chat.preferences.changed(**changes)
        self._saver.save(self.chat)
        self.history.remark_on(self.chat)

    def open_chat(self, chat: Chat) -> None:
        self.chat = chat
        self.unsent.stop_editing()
        self.composer.recall_only([entry.text for entry in chat.entries if entry.role == "user"])
        self.status.finish, self.status.used, self.status.speed = None, 0, 0
        self.history.clear()
        self.history.show(chat)
        if settings := chat.preferences.describe_settings():
            self.history.note(settings)
        self._show_state()

    def _show_state(self) -> None:
        self._attached.show(self.unsent.attachments)
        self.status.trimmed = self.chat.preferences.first_entry
        self.status.catch_up()

    def _leave_deleted_chat(self) -> None:
        """Starts a new chat. Unlike /new, it keeps no settings, since the system prompt was deleted with the chat."""
        self.open_chat(self._launch.new_chat())

    def delete_for_good(self, delete: Callable[[], None]) -> None:
        """Runs one of the deletions in `sessions/deletion.py`, and then wipes the file."""
        try:
            delete()
        except StrataError as error:
            self.tell(str(error), problem=True)
        self._wipe_deleted(asyncio.get_running_loop().run_in_executor(None, self.store.wipe_deleted))
        if self.store.was_deleted(self.chat):
            self._leave_deleted_chat()

    @work
    async def _wipe_deleted(self, wiping: asyncio.Future[None]) -> None:
        """Reports a failed wipe. The wipe runs in the loop's executor, so it finishes even if the user quits."""
        try:
            await asyncio.shield(wiping)
        except StrataError as error:
            self.tell(str(error), problem=True)

    def _report(self, error: StrataError | OSError) -> None:
        if isinstance(error, ChatDeletedError):
            self.action_stop()
            self.delete_for_good(partial(forget_cached, self.chat.cache_ids))
        text = str(error)
        if isinstance(error, ContextOverflowError):
            detach = "/detach removes the attachments, " if self.unsent.attachments else ""
            text = f"{text.splitlines()[0]} Nothing was sent.\n{detach}{WAYS_TO_ROOM}"
        self.history.note(text, problem=True)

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
            elif self._answering or self.attaching:
                self.composer.put(event.text)
                raise StrataError("Wait for the attachment, or press Esc to drop it.") if self.attaching else still_busy
            else:
                text = event.text[1:] if event.text.startswith("//") else event.text
                self.answer(self.unsent.entries(self.chat, text), typed=event.text)
        except (StrataError, OSError) as error:
            self._report(error)
        self._show_state()

    def answer(self, entries: list[Entry], *, typed: str | None = None) -> None:
        """Makes `entries` the chat, once the model has accepted them, and has it reply or go on with its reply."""
        self._answering = True
        self.run_worker(self._answer(entries, typed))

    async def _answer(self, entries: list[Entry], typed: str | None) -> None:
        try:
            pending = await self._start(entries)
            self.unsent.stop_editing()
            if typed is not None:
                self.unsent.remove(entries[-1].attachments)
                typed = None  # it is in the chat now
            self._saver.save(self.chat)
            self._show_state()
            await follow_reply(pending, self.history, self.status, partial(self._saver.save, self.chat, if_due=True))
            self._saver.save(self.chat)
        except (StrataError, AbandonedError) as error:
            if typed is not None and not self.composer.text:
                self.composer.put(typed)
            if isinstance(error, StrataError):
                self._report(error)
        finally:
            self._pending, self._answering = None, False
            self.status.replying, self.status.task_shown = False, None
            self.status.catch_up()

    async def _start(self, entries: list[Entry]) -> PendingReply:
        while self._loading:
            await asyncio.sleep(SHORTEST_FRAME)
        if not (responder := self.responder):
            raise StrataError("No model is loaded. /model picks one.")
        if self.store.was_deleted(self.chat):
            raise ChatDeletedError
        turn = self.chat.turn(entries, is_saved=not self._saver.is_failing)
        self._pending, self._awaiting = PendingReply(responder, turn), ScreenReporter(self.status, self)
        await in_thread(partial(self._pending.start, self._awaiting))
        self.chat.begin_reply(entries, responder.name)
        self.history.show(self.chat)
        report_unsent_pictures(turn, responder, self.history.note)
        return self._pending

    def action_stop(self) -> None:
        if self._pending:
            self._awaiting.abandoned = True
            self._pending.cancel()
        elif waiting := self.attaching or self._loading:
            waiting.abandoned = True
        elif self.unsent.is_editing:
            self.unsent.stop_editing()
            self.composer.put("")
            self._show_state()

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
