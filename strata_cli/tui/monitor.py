"""`strata monitor`: a live view of a running server."""

import time
from collections import deque
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.color import Color
from textual.containers import Horizontal
from textual.widgets import Sparkline, Static

from strata_cli.base.errors import StrataError
from strata_cli.base.json_values import Json
from strata_cli.base.text import format_size, printable
from strata_cli.clients.registry import RunningServer
from strata_cli.clients.remote import describe_state, fetch_status
from strata_cli.planning.layout import Part
from strata_cli.tui.threads import in_thread

POLL_SECONDS = 1.0
_FADE = 0.8  # of the heat, at each poll that finds new routes
_SHADES = 12
_MOST_TASKS = 4


def _pooled(values: NDArray[np.float64], most: int, axis: int) -> NDArray[np.float64]:
    starts = np.unique(np.linspace(0, values.shape[axis], max(most, 1), endpoint=False).astype(int))
    return np.asarray(np.maximum.reduceat(values, starts, axis), np.float64)


def heat_map(heat: NDArray[np.float64], width: int, height: int, cold: Color, hot: Color) -> Text:
    """Layers run down and experts across. A character is two layers tall, and shows the busiest that it covers."""
    grid = _pooled(_pooled(heat, 2 * height, 0), width, 1)
    levels = np.rint(np.sqrt(grid / max(grid.max(), 1e-9)) * _SHADES).astype(int).tolist()
    shades = [cold.blend(hot, level / _SHADES).rich_color for level in range(_SHADES + 1)]
    text, cell = Text(no_wrap=True), "▀" * max(1, width // grid.shape[1])
    for upper, lower in zip(levels[::2], [*levels[1::2], [0] * grid.shape[1]], strict=False):
        for top, bottom in zip(upper, lower, strict=True):
            text.append(cell, Style(color=shades[top], bgcolor=shades[bottom]))
        text.append("\n")
    return text[:-1]


def _open_row(request: Json) -> list[str]:
    read = f"{request['prompt_tokens']:,}" if request["prompt_tokens"] else ""
    return [
        f"{request['seconds']:.0f} s ago",
        request["api"],
        request["model"],
        "",
        read,
        "",
        "",
        "",
        "",
        request["stage"],
    ]


def _ended_row(request: Json) -> list[str]:
    start = [time.strftime("%H:%M:%S", time.localtime(request["time"])), request["api"], request["model"]]
    if "code" in request:
        return [*start, "", "", "", "", "", "", f"refused {request['status']}"]
    counts = (request["prompt_tokens"] - request["cached_tokens"], request["cached_tokens"], request["output_tokens"])
    rate = request["expert_hit_rate"]
    figures = [f"{request['waited']:.1f}", *(f"{count:,}" for count in counts), f"{request['speed']:.1f}"]
    return [*start, *figures, "" if rate is None else f"{rate:.0%}", request["reason"]]


def _requests(status: Json, most: int) -> Table:
    """Open requests first. They leave a third of the rows to the latest that were answered or refused."""
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), expand=True)
    for heading in ("Time", "API", "Model", "Wait", "Read", "Reused", "Wrote", "tok/s", "Hits", "State"):
        is_cut_first = heading in ("API", "Model")
        table.add_column(heading, no_wrap=True, ratio=1 if is_cut_first else None)
    ended = sorted(status["recent"] + status["refused"], key=lambda request: request["time"], reverse=True)
    open_rows = most - min(len(ended), most // 3)
    for row in [*map(_open_row, status["open"][:open_rows]), *map(_ended_row, ended)][:most]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _memory(status: Json) -> str:
    engine, totals, plan = status["engine"], status["totals"], status["plan"]
    if not plan or status["state"] in ("unloaded", "loading"):
        return "No model is in memory." if status["state"] == "unloaded" else ""
    lines = []
    for place, parts in plan["places"].items():
        experts = parts.get(Part.EXPERTS, 0) + parts.get(Part.EXPERT_CACHE, 0)
        planned = sum(parts.values()) - parts.get(Part.PREFIX_CACHE, 0)
        lines.append(f"{place}: {format_size(planned)}" + (f", experts {format_size(experts)}" if experts else ""))
    if engine:
        lines.append(f"Resident: {format_size(engine['resident_bytes'])}")
    if not totals:
        return "\n".join([*lines, "The cache's figures are shown only to the server's account."])
    if engine:
        lines.append(f"Prefixes in RAM: {format_size(engine['prefix_ram_bytes'])}")
        lines.append(f"Prefixes on disk: {format_size(engine['saved_bytes'])}")
        lines.append(f"KV cache: {engine['cells_used']:,}/{plan['context']:,}")
    return "\n".join([*lines, f"Prompt tokens reused: {totals['cached'] / max(totals['prompt'], 1):.0%}"])


class MonitorApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [("q,escape,ctrl+c", "quit"), ("t", "toggle_dark")]
    CSS = """
    #heading { height: auto; min-height: 2; padding: 0 1; text-wrap: nowrap; text-overflow: ellipsis; }
    Sparkline, #memory, #experts, #requests { border: round $primary; padding: 0 1; }
    Sparkline { height: 5; }
    Horizontal { height: 3fr; }
    #memory { width: 34; height: 100%; }
    #experts { width: 1fr; height: 100%; }
    #requests { height: 2fr; }
    """

    def __init__(self, server: RunningServer) -> None:
        super().__init__()
        self._server = server
        self._speeds = deque([0.0] * 60, maxlen=60)
        self._last: tuple[float, int] | None = None
        self._routes: NDArray[np.float64] | float = 0.0
        self._heat: NDArray[np.float64] | float = 0.0

    def compose(self) -> ComposeResult:
        yield Static(id="heading", markup=False)
        yield Sparkline(list(self._speeds))
        yield Horizontal(Static(id="memory", markup=False), Static(id="experts"))
        yield Static(id="requests")

    def on_mount(self) -> None:
        titles = {"#memory": "Memory", "#experts": "Experts across, layers down", "#requests": "Requests"}
        for selector, title in titles.items():
            self.query_one(selector).border_title = title
        self.set_interval(POLL_SECONDS, self._poll)
        self._poll()

    @work(exclusive=True)
    async def _poll(self) -> None:
        heading, server = self.query_one("#heading", Static), self._server
        try:
            status = await in_thread(lambda: fetch_status(server))
        except StrataError as error:
            heading.update(f"{error} q quits.")
            return
        engine, requests = status["engine"], self.query_one("#requests", Static)
        title = f"{describe_state(status)} · q quits · {server.url} · {status['model']}"
        heading.update(printable("\n".join([title, *(task["text"] for task in status["tasks"][:_MOST_TASKS])])))
        self.query_one("#memory", Static).update(_memory(status))
        requests.update(_requests(status, max(1, requests.size.height - 1)))
        requests.border_title = f"Requests: {status['open_count']} open"
        self._show_speed(engine["tokens_written"] if engine else 0)
        if engine and "routing" in engine:
            self._show_experts(engine["routing"])
        else:
            self._routes = self._heat = 0.0
            self.query_one("#experts", Static).update("")

    def _show_speed(self, written: int) -> None:
        now, line = time.monotonic(), self.query_one(Sparkline)
        if self._last:
            self._speeds.append(max(0, written - self._last[1]) / (now - self._last[0]))
        self._last, line.data = (now, written), list(self._speeds)
        line.border_title = (
            f"Output over the last minute: {self._speeds[-1]:.0f} tok/s now, {max(self._speeds):.0f} at most"
        )

    def _show_experts(self, routing: list[list[int]] | None) -> None:
        panel = self.query_one("#experts", Static)
        if not routing:
            panel.update("No routing to show: the model is dense, or Strata's backend is off.")
            return
        routes = np.array(routing, np.float64)
        if np.shape(self._routes) != routes.shape:  # another model's
            self._routes = self._heat = 0.0
        new = np.maximum(routes - self._routes, 0)
        fade = _FADE if new.any() else 1
        self._routes, self._heat = routes, self._heat * fade + new
        cold, hot = (Color.parse(self.theme_variables[name]) for name in ("surface", "accent"))
        panel.update(heat_map(np.asarray(self._heat), panel.size.width, panel.size.height, cold, hot))
