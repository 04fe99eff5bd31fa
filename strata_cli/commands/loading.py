"""Getting a model running, for the commands that need one."""

from strata_cli.bench.calibration import calibrated
from strata_cli.chat.chat_model import ChatModel
from strata_cli.commands.terminal import TerminalReporter
from strata_cli.packs.store import Store
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.spec import ModelSpec


def start_model(spec: ModelSpec, reporter: TerminalReporter) -> ChatModel:
    model = ChatModel(calibrated(spec, reporter), reporter)
    Store().remember(spec.name)
    info = model.engine.info
    for line in describe_plan(info.plan):
        reporter.note(line)
    work = "Experts" if spec.shape.experts else "Matrix products"
    reporter.note(f"{work} on the CPU: " + (f"Strata's backend ({info.kernels})" if info.kernels else "ggml's backend"))
    return model
