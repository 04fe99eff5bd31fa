import json
from dataclasses import asdict
from typing import Annotated

import typer

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.commands.flags import ModelArgument, with_options


def _check_gpu(options: EngineOptions, reporter: Reporter, *, as_json: bool) -> None:
    from strata_cli.bench.gpu_check import check_gpu, describe

    report = check_gpu(options, reporter)
    print(json.dumps(report, indent=2) if as_json else describe(report))
    if not report["passed"]:
        raise typer.Exit(1)


@with_options
def bench(
    model: ModelArgument = None,
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="Compare with this OpenAI-compatible server, not --backend ggml.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Timed rounds of each workload.")] = 5,
    only: Annotated[
        str | None, typer.Option(metavar="A,B", help="Run only the workloads that start with these.")
    ] = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Find and remember the best GPU settings.")] = False,
    gpu_check: Annotated[
        bool, typer.Option("--gpu-check", help="Check and time the GPU's expert engines. Needs no model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results, hardware and versions as JSON.")] = False,
    *,
    engine: EngineOptions,
) -> None:
    """Measure Strata side by side with stock llama.cpp."""
    from strata_cli.bench import calibration, report, session
    from strata_cli.chat.chat_model import find_model
    from strata_cli.commands.terminal import TerminalReporter, plain_console

    reporter = TerminalReporter()
    if gpu_check:
        if model or against or only or calibrate:
            raise StrataError("--gpu-check writes its own model.\nLeave out MODEL, --against, --only and --calibrate.")
        _check_gpu(engine, reporter, as_json=as_json)
        return
    spec = find_model(model, engine, reporter)
    if calibrate:
        result = calibration.calibrate(spec, reporter)
        print(json.dumps(asdict(result), indent=2) if as_json else calibration.describe(result))
        return
    results = session.run_benchmark(spec, against, rounds, only, reporter)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        plain_console().print(report.render(results))
