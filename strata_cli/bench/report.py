"""A benchmark's results as a table."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from strata_cli.base.json_values import Json
from strata_cli.base.text import format_size, printable

_BAR_WIDTH = 14


def _figure(side: Json, unit: str) -> Text:
    spread = (side["most"] - side["least"]) / 2 / side["median"]
    return Text.assemble(f"{side['median']:,.{1 if side['median'] < 100 else 0}f} {unit} ", (f"±{spread:.0%}", "dim"))


def _notes(results: Json) -> Iterator[str]:
    rows, hardware = {row["name"]: row for row in results["workloads"]}, results["hardware"]
    if "decode" in rows and not hardware["gpus"]:
        limit = hardware["memory_bytes_per_second"] / results["model"]["bytes_per_token"]
        ours, theirs = (rows["decode"][side]["median"] / limit for side in ("strata", "other"))
        speed = format_size(hardware["memory_bytes_per_second"])
        yield f"Memory reads {speed}/s, or {limit:,.0f} tok/s. Decode reaches {ours:.0%}; the other, {theirs:.0%}."
    for key, label in (("draft_acceptance", "Drafts accepted"), ("expert_hit_rate", "Expert hit rate")):
        shown = (name for name in ("decode", "code edit") if name in rows and rows[name]["strata"][key] is not None)
        if figures := [f"{rows[name]['strata'][key]:.0%} in {name}" for name in shown]:
            yield f"{label}: {', '.join(figures)}."
    if peaks := [f"{format_size(size)} ({side})" for side, size in results["peak_memory"].items() if size]:
        yield f"Peak memory: {', '.join(peaks)}."
    order = "alternating rounds" if results["alternating"] else "rounds, one side after the other,"
    yield f"Medians of {results['rounds']} {order} after a warm-up; ± is half the range. Other: {results['other']}."


def render(results: Json) -> Group:
    hardware = results["hardware"]
    machine = ", ".join([hardware["processor"], f"{hardware['threads']} threads", *hardware["gpus"]])
    table = Table("Workload", box=None, pad_edge=False)
    for heading in ("Strata", "Other", "Speed-up"):
        table.add_column(heading, justify="left" if heading == "Speed-up" else "right", no_wrap=True)
    longest = max(2, *(row["speedup"] for row in results["workloads"]))
    for row in results["workloads"]:
        bar = ("█" * max(1, round(_BAR_WIDTH * row["speedup"] / longest)), "green" if row["speedup"] >= 1 else "red")
        figures = (_figure(row[side], row["unit"]) for side in ("strata", "other"))
        table.add_row(row["name"], *figures, Text.assemble(f"{row['speedup']:.2f}x ", bar))
    title = Text(printable(f"{results['model']['name']} on {machine}"), "bold")
    return Group(title, table, *(Text(printable(note), "dim") for note in _notes(results)))
