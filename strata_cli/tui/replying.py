"""Shows a reply as it is written."""

import asyncio
from collections.abc import Callable

from strata_cli.engine.types.events import Finish, FinishReason
from strata_cli.tui.history_view import HistoryView
from strata_cli.tui.pace import Pace
from strata_cli.tui.session import PendingReply
from strata_cli.tui.status import Meter, StatusLine
from strata_cli.tui.threads import in_thread

WAYS_TO_ROOM = "/trim leaves out the older half of the chat, /new starts afresh, and --max-context makes more room."


async def follow_reply(
    pending: PendingReply, history: HistoryView, status: StatusLine, after_frame: Callable[[], None]
) -> Finish | None:
    """Streams the pending reply into the last reply that `history` shows, until it ends."""
    fetching = asyncio.ensure_future(in_thread(pending.fetch))
    view = history.last_reply()
    assert view
    view.live = status.replying = True
    history.redraw(view)
    meter, pace = Meter(status), Pace()
    while view.live:
        await asyncio.wait([fetching], timeout=pace.next_frame())
        events = pending.take()
        if pending.cancelled:  # a step that is under way can't be interrupted, so the screen doesn't wait for it
            events.append(Finish(FinishReason.CANCELLED))
        for event in events:
            if view.live:
                view.entry.absorb(event)
                meter.note(event)
                view.live = not isinstance(event, Finish)
        history.redraw(view)
        after_frame()
    status.replying, status.task_shown = False, None
    if view.entry.ending is FinishReason.CONTEXT_FULL:
        history.note(f"The context is full, so the reply was cut.\n{WAYS_TO_ROOM}", problem=True)
    elif view.entry.ending is FinishReason.FAILED and status.finish:
        history.note(str(status.finish.detail), problem=True)
    return status.finish
