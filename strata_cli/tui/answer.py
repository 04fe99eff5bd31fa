"""Carries out the steps of one answer on the screen. `sessions/tools/loop.py` decides what they are."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from strata_cli.base.errors import StrataError
from strata_cli.sessions.database import ChatDeletedError
from strata_cli.sessions.responder import Responder, report_unsent_pictures
from strata_cli.sessions.saved_chat import Entry
from strata_cli.sessions.tools.loop import CallStep, QuestionStep, ReplyStep, ToolLoop
from strata_cli.tui.call_dialog import CallDialog
from strata_cli.tui.pace import SHORTEST_FRAME
from strata_cli.tui.replying import follow_reply
from strata_cli.tui.session import PendingReply
from strata_cli.tui.status import AbandonedError, ScreenReporter
from strata_cli.tui.threads import in_thread

if TYPE_CHECKING:
    from strata_cli.tui.app import ChatApp


class Answer:
    def __init__(self, app: "ChatApp", entries: list[Entry]) -> None:
        self._app, self._entries = app, entries
        self._reporter = ScreenReporter(app.status, app)
        self._pending: PendingReply | None = None
        self._was_in_chat = bool(entries[-1].number)  # as with /retry and /continue
        self.is_accepted = False  # the model has taken the entries, so they are the chat now

    def stop(self) -> None:
        self._reporter.abandoned = True
        if self._pending:
            self._pending.cancel()

    async def run(self) -> None:
        """Raises AbandonedError if it is stopped, and StrataError if it can't go on."""
        app = self._app
        while app.loading:
            await asyncio.sleep(SHORTEST_FRAME)
        self._reporter.check()
        if not (responder := app.responder):
            raise StrataError("No model is loaded. /model picks one.")
        if app.store.was_deleted(app.chat):
            raise ChatDeletedError
        for step in ToolLoop(app.chat, app.toolbox, responder).steps(self._entries):
            match step:
                case ReplyStep():
                    await self._reply(step, responder)
                case QuestionStep():
                    await self._ask(step)
                case CallStep():
                    await self._call(step)
            self._reporter.check()

    async def _reply(self, step: ReplyStep, responder: Responder) -> None:
        app = self._app
        turn = app.chat.turn(step.entries, app.toolbox.definitions, is_saved=not app.saver.is_failing)
        self._pending = PendingReply(responder, turn)
        await in_thread(partial(self._pending.start, self._reporter))
        app.chat.begin_reply(step.entries, responder.name)
        app.history.show(app.chat)
        if not self.is_accepted:
            self.is_accepted = True
            report_unsent_pictures(turn, responder, app.history.note)
            app.unsent.stop_editing()
            if not self._was_in_chat:
                app.unsent.remove(step.entries[-1].attachments)
        app.saver.save(app.chat)
        app.show_state()
        save_if_due = partial(app.saver.save, app.chat, if_due=True)
        step.finish = await follow_reply(self._pending, app.history, app.status, save_if_due)
        self._pending = None
        app.saver.save(app.chat)

    async def _ask(self, step: QuestionStep) -> None:
        consent = await self._app.push_screen_wait(CallDialog(step))
        if consent is None:
            raise AbandonedError
        step.consent = consent

    async def _call(self, step: CallStep) -> None:
        app = self._app
        app.saver.save(app.chat)
        try:
            if step.run:
                await in_thread(partial(step.run, self._reporter))
        except (AbandonedError, StrataError):
            self._show_result()
            raise
        self._show_result()

    def _show_result(self) -> None:
        self._app.history.show(self._app.chat)
        self._app.saver.save(self._app.chat)
