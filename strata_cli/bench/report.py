"""A benchmark's results as a table."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from strata_cli.base.json_values import Json
from strata_cli.base.text import format_size, printable
from strata_cli.bench import agent_loop
from strata_cli.bench.baseline import describe_generic

_BAR_WIDTH = 14


def _figure(side: Json, unit: str) -> Text:
    spread = (side["most"] - side["least"]) / 2 / side["median"]
    decimals = 2 if unit == "s" else 1 if side["median"] < 100 else 0
    return Text.assemble(f"{side['median']:,.{decimals}f} {unit} ", (f"±{spread:.0%}", "dim"))


def _labels(results: Json) -> dict[str, str]:
    """Packs' names are too long for a heading."""
    return {"strata": "A", "other": "B"} if results["other_model"] else {"strata": "Strata", "other": "Other"}


def _turn(tokens: Json) -> str:
    if tokens["prompt"] is None or tokens["cached"] is None:
        return f"wrote {tokens['output']:,.0f} tokens, and didn't say how many it read"
    read = tokens["prompt"] - tokens["cached"]
    return f"read {read:,.0f} tokens of a prompt of {tokens['prompt']:,.0f}, and wrote {tokens['output']:,.0f}"


def _divergence(found: Json) -> Iterator[str]:
    yield f"On {found['tokens']:,} tokens of {found['text']}:"
    yield (
        f"  KL divergence of B from A: mean {found['mean']:.4f}, median {found['median']:.4f}, "
        f"99th percentile {found['percentile_99']:.4f}"
    )
    yield f"  Same likeliest token: {found['same_likeliest_token']:.1%}"
    yield f"  Perplexity: {found['perplexity']['strata']:,.2f} (A), {found['perplexity']['other']:,.2f} (B)"


def _findings(results: Json) -> Iterator[Text]:
    """What must not be overlooked among the notes."""
    if results["generic_baseline"]:
        yield Text(describe_generic(results["ggml_lacks"]), "yellow")
    if results["other_model"]:
        for label, model in (("A", results["model"]), ("B", results["other_model"])):
            yield Text(printable(f"{label}: {model['name']}, {format_size(model['bytes'])}"))
        if results["divergence"]:
            yield from (Text(printable(line)) for line in _divergence(results["divergence"]))
        else:
            yield Text("Add --text FILE to compare their predictions too.", "dim")


def _notes(results: Json) -> Iterator[str]:
    rows, hardware = {row["name"]: row for row in results["workloads"]}, results["hardware"]
    if "decode" in rows and not hardware["gpus"]:
        limit = hardware["memory_bytes_per_second"] / results["model"]["bytes_per_token"]
        others_bytes = (results["other_model"] or results["model"])["bytes_per_token"]
        ours = rows["decode"]["strata"]["median"] / limit
        theirs = rows["decode"]["other"]["median"] * others_bytes / hardware["memory_bytes_per_second"]
        speed = format_size(hardware["memory_bytes_per_second"])
        yield f"Memory reads {speed}/s, or {limit:,.0f} tok/s. Decode reaches {ours:.0%}; the other, {theirs:.0%}."
    labels = _labels(results)
    for row in (row for name, row in rows.items() if name.startswith(agent_loop.NAME)):
        for side, label in labels.items():
            yield f"In the agent's average turn, {label} {_turn(row[side]['tokens_per_request'])}."
    for key, label in (("draft_acceptance", "Drafts accepted"), ("expert_hit_rate", "Expert hit rate")):
        shown = (name for name in ("decode", "code edit") if name in rows and rows[name]["strata"][key] is not None)
        if figures := [f"{rows[name]['strata'][key]:.0%} in {name}" for name in shown]:
            yield f"{label}: {', '.join(figures)}."
    if peaks := [f"{format_size(size)} ({labels[side]})" for side, size in results["peak_memory"].items() if size]:
        yield f"Peak memory: {', '.join(peaks)}."
    order = "alternating rounds" if results["alternating"] else "rounds, one side after the other,"
    other = "Rates of drafts and hits are A's" if results["other_model"] else f"Other: {results['other']}"
    yield f"Medians of {results['rounds']} {order} after a warm-up; ± is half the range. {other}."


def render(results: Json) -> Group:
    hardware = results["hardware"]
    machine = ", ".join([hardware["processor"], f"{hardware['threads']} threads", *hardware["gpus"]])
    table = Table("Workload", box=None, pad_edge=False)
    for label in _labels(results).values():
        table.add_column(label, justify="right", no_wrap=True)
    table.add_column("A's speed-up" if results["other_model"] else "Speed-up", no_wrap=True)
    longest = max(2, *(row["speedup"] for row in results["workloads"]))
    for row in results["workloads"]:
        bar = ("█" * max(1, round(_BAR_WIDTH * row["speedup"] / longest)), "green" if row["speedup"] >= 1 else "red")
        figures = (_figure(row[side], row["unit"]) for side in ("strata", "other"))
        table.add_row(row["name"], *figures, Text.assemble(f"{row['speedup']:.2f}x ", bar))
    title = Text(printable(f"{results['model']['name']} on {machine}"), "bold")
    return Group(title, table, *_findings(results), *(Text(printable(note), "dim") for note in _notes(results)))
