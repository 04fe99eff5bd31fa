"""`strata chat` on a terminal."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from strata_cli.base.errors import ContextOverflowError, StrataError
from strata_cli.base.progress import Reporter
from strata_cli.base.text import printable
from strata_cli.clients.address import NamedServer
from strata_cli.clients.named_servers import named_responder, with_chat_packs, with_packs
from strata_cli.packs.packer import ChoiceNeededError
from strata_cli.packs.sources import Source
from strata_cli.packs.store import Store
from strata_cli.sessions.database import ChatDeletedError, ChatStore
from strata_cli.sessions.deletion import forget_cached
from strata_cli.sessions.launch import Launch
from strata_cli.sessions.responder import Responder
from strata_cli.sessions.saved_chat import Chat, Entry
from strata_cli.sessions.saver import Saver
from strata_cli.sessions.tools.toolbox import Toolbox
from strata_cli.sessions.unsent import UnsentMessage
from strata_cli.tui import slash
from strata_cli.tui.answer import Answer
from strata_cli.tui.attachment_list import AttachmentList
from strata_cli.tui.call_dialog import CallDialog
from strata_cli.tui.composer import Composer
from strata_cli.tui.dialogs import Confirm, ModelChooser, pack_chooser
from strata_cli.tui.history_view import HistoryView
from strata_cli.tui.pace import LONGEST_FRAME
from strata_cli.tui.replying import WAYS_TO_ROOM
from strata_cli.tui.session import open_responder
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

    def __init__(self, launch: Launch, server: NamedServer | None = None) -> None:
        super().__init__()
        self.launch: Launch = launch
        self._server, self._first_notes = server, list[str]()
        self.toolbox = Toolbox(launch.tools)
        self.store = ChatStore()
        self.chat = launch.first_chat(self.store, self._first_notes.append)
        self.unsent = UnsentMessage(launch.attachments)
        self.responder: Responder | None = None
        self.history, self.status, self._attached = HistoryView(), StatusLine(), AttachmentList()
        self.composer, self._hints = Composer(partial(slash.completions, self)), Static(markup=False, id="hints")
        self.saver = Saver(self.store, lambda text: self.tell(text, problem=True))
        self.attaching: ScreenReporter | None = None
        self.loading: ScreenReporter | None = None
        self._answer: Answer | None = None

    def compose(self) -> ComposeResult:
        yield from (self.history, self._hints, self._attached, self.composer, self.status)

    def on_mount(self) -> None:
        self.composer.focus()
        self.open_chat(self.chat)
        for note in self._first_notes:
            self.history.note(note)
        self.set_interval(LONGEST_FRAME, self.status.catch_up)
        model, store = self.launch.first_model(self.chat), Store()
        self.load_model(model, choose=not (model or self._server or store.last_used_name() in store.names()))
        if self._server:
            self.run_worker(self._list_packs(self._server))

    def on_unmount(self) -> None:
        if self.loading:
            self.loading.abandoned = True
        if self._answer:
            self._answer.stop()
            try:
                self.saver.save(self.chat)
            except ChatDeletedError:
                forget_cached(self.chat.cache_ids)
        self.toolbox.close()
        self._release_responder()
        self.store.close()

    @property
    def busy(self) -> bool:
        return bool(self._answer or self.loading or self.attaching)

    def tell(self, text: str, *, problem: bool = False) -> None:
        """Shows a note. Like `ask`, it may be called from any thread."""
        self.call_later(self.history.note, text, problem=problem)

    def ask(self, question: str) -> Future[bool]:
        answer: Future[bool] = Future()
        self.call_later(self.push_screen, Confirm(question), answer.set_result)
        return answer

    def prefer(self, **changes: Any) -> None:
        self.chat.preferences = self.chat.preferences.changed(**changes)
        self.saver.save(self.chat)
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
        self._note_if_amid_calls()
        self.show_state()

    def show_state(self) -> None:
        self._attached.show(self.unsent.attachments)
        self.status.trimmed = self.chat.preferences.first_entry
        self.status.catch_up()

    def _leave_deleted_chat(self) -> None:
        """Starts a new chat. Unlike /new, it keeps no settings, since the system prompt was deleted with the chat."""
        self.open_chat(self.launch.new_chat())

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
            tools = "/tools off leaves out the tools, " if self.toolbox.tools else ""
            text = f"{text.splitlines()[0]} Nothing was sent.\n{detach}{tools}{WAYS_TO_ROOM}"
        self.history.note(text, problem=True)

    def _release_responder(self) -> None:
        responder, self.responder = self.responder, None
        if responder:
            responder.close()

    async def _list_packs(self, server: NamedServer) -> Sequence[str]:
        """Those to choose from, which Tab then completes too."""
        packs = (await in_thread(partial(with_chat_packs, server))).packs
        self.launch = replace(self.launch, server_packs=packs)
        return packs

    async def _choose_model(self, sizes: Sequence[Source]) -> str | None:
        if not self._server:
            return await self.push_screen_wait(ModelChooser(self.launch.options, sizes))
        self._server = server = await in_thread(partial(with_packs, self._server, Reporter()))
        return await self.push_screen_wait(pack_chooser(server.url, await self._list_packs(server)))

    def _open_responder(self, reference: str | None, reporter: Reporter) -> Responder:
        if self._server:
            return named_responder(self._server, reference, self.launch.options, reporter)
        return open_responder(reference, self.launch.options, reporter, self._release_responder)

    @work
    async def load_model(self, reference: str | None, *, choose: bool = False, sizes: Sequence[Source] = ()) -> None:
        try:
            if choose and not (reference := await self._choose_model(sizes)):
                return
            self.loading = ScreenReporter(self.status, self)
            self.responder = await in_thread(partial(self._open_responder, reference, self.loading))
        except ChoiceNeededError as choice:
            self.load_model(None, choose=True, sizes=choice.sources)
        except AbandonedError:
            self.tell("Stopped. A download goes on from where it was when you next choose that model.")
        except (StrataError, OSError) as error:
            self.tell(str(error), problem=True)
        finally:
            gc.collect()
            gc.freeze()  # or a full collection would go over all that is loaded, in the middle of a reply
            self.loading = None
            self.status.model = self.responder.name if self.responder else ""
            self.status.context = self.responder.context if self.responder else 0
        if self.responder and self.toolbox.awaits_start:
            await self.change_tools(self.toolbox.start)

    async def change_tools(self, change: Callable[[Reporter], None]) -> None:
        """Starts or stops the MCP servers. A message waits for that as it does for a model."""
        self.loading = ScreenReporter(self.status, self)
        try:
            await in_thread(partial(change, self.loading))
        except AbandonedError:
            self.tell("Stopped, so there are no tools. /tools on starts the servers.")
        except (StrataError, OSError) as error:
            self.tell(str(error), problem=True)
        finally:
            self.loading = None

    def on_text_area_changed(self) -> None:
        hints = slash.hints(self, self.composer.text[:500])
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
            elif self._answer or self.attaching:
                self.composer.put(event.text)
                raise StrataError("Wait for the attachment, or press Esc to drop it.") if self.attaching else still_busy
            else:
                text = event.text[1:] if event.text.startswith("//") else event.text
                self.answer(self.unsent.entries(self.chat, text), typed=event.text)
        except (StrataError, OSError) as error:
            self._report(error)
        self.show_state()

    def answer(self, entries: list[Entry], *, typed: str | None = None) -> None:
        """Makes `entries` the chat, once the model has accepted them, and has it reply or go on with its reply."""
        self._answer = Answer(self, entries)
        self.run_worker(self._follow(self._answer, typed))

    async def _follow(self, answer: Answer, typed: str | None) -> None:
        try:
            await answer.run()
        except (StrataError, AbandonedError) as error:
            if typed is not None and not answer.is_accepted and not self.composer.text:
                self.composer.put(typed)
            if isinstance(error, StrataError):
                self._report(error)
            self._note_if_amid_calls()
        finally:
            self._answer = None
            self.status.replying, self.status.task_shown = False, None
            self.status.catch_up()

    def _note_if_amid_calls(self) -> None:
        if self.chat.is_amid_calls:
            self.history.note("Stopped among the calls. /continue goes on, /retry starts over.")

    def action_stop(self) -> None:
        if self._answer:
            self._answer.stop()
        if waiting := self.attaching or self.loading:
            waiting.abandoned = True
        elif self.unsent.is_editing and not self._answer:
            self.unsent.stop_editing()
            self.composer.put("")
            self.show_state()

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
        view = self.screen.arguments if isinstance(self.screen, CallDialog) else self.history
        (view.scroll_page_down if step > 0 else view.scroll_page_up)(animate=False)
