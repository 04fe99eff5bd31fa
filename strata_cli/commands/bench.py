import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.commands.completion import model_names
from strata_cli.commands.flags import ModelArgument, with_options


def _check_gpu(options: EngineOptions, reporter: Reporter, *, as_json: bool) -> None:
    from strata_cli.bench.gpu_check import check_gpu, describe

    report = check_gpu(options, reporter)
    print(json.dumps(report, indent=2) if as_json else describe(report))
    if not report["passed"]:
        raise typer.Exit(1)


def _refuse_beside(what: str, others: Mapping[str, object]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise StrataError(f"{what}.\nLeave out {', '.join(given)}.")


@with_options
def bench(
    model: ModelArgument = None,
    other: Annotated[
        str | None,
        typer.Argument(
            metavar="[OTHER]",
            show_default=False,
            autocompletion=model_names,
            help="Another pack of the same model, to compare with.",
        ),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="Compare with this OpenAI-compatible server, not --backend ggml.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Timed rounds of each workload.")] = 5,
    only: Annotated[
        str | None, typer.Option(metavar="A,B", help="Run only the workloads that start with these, such as agent.")
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(metavar="N", min=1024, max=2**24, help="Also time an agent's turns, N tokens into its work."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, help="Measure OTHER's KL divergence from MODEL on this text."),
    ] = None,
    text_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**20, help="How much of the text to use. Default: 2,048.")
    ] = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Find and remember the best GPU settings.")] = False,
    gpu_check: Annotated[
        bool, typer.Option("--gpu-check", help="Check and time the GPU's expert engines. Needs no model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results, hardware and versions as JSON.")] = False,
    *,
    engine: EngineOptions,
) -> None:
    """Measure Strata side by side with stock llama.cpp, or one pack beside another."""
    from strata_cli.bench import calibration, divergence, report, session
    from strata_cli.chat.chat_model import find_model
    from strata_cli.commands.terminal import TerminalReporter, plain_console

    reporter = TerminalReporter()
    comparing = {"OTHER": other, "--depth": depth, "--text": text, "--text-tokens": text_tokens}
    if gpu_check:
        timing = {"--against": against, "--only": only, "--calibrate": calibrate}
        _refuse_beside("--gpu-check writes its own model", {"MODEL": model, **comparing, **timing})
        _check_gpu(engine, reporter, as_json=as_json)
        return
    if calibrate:
        _refuse_beside("--calibrate times the settings of one model", comparing)
    if other:
        _refuse_beside("Two packs are compared with each other", {"--against": against})
    if (text and not other) or (text_tokens and not text):
        raise StrataError("A KL divergence needs two packs and a text.\nRun `strata bench A B --text FILE`.")
    spec = find_model(model, engine, reporter)
    if calibrate:
        result = calibration.calibrate(spec, reporter)
        print(json.dumps(asdict(result), indent=2) if as_json else calibration.describe(result))
        return
    second, found = find_model(other, engine, reporter) if other else None, None
    if second:
        divergence.require_one_model(spec, second)
    benchmark = session.Benchmark(spec, second or against or None, session.Choices(rounds, only, depth))
    if second and text:
        found = divergence.measure_divergence(spec, second, text, text_tokens or divergence.DEFAULT_TOKENS, reporter)
    results = benchmark.run(reporter) | {"divergence": found}
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        plain_console().print(report.render(results))
