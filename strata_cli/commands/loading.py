"""Getting a model running, for the commands that need one."""

from strata_cli.base.progress import Reporter
from strata_cli.chat.chat_model import ChatModel
from strata_cli.commands.features import describe_features
from strata_cli.packs.store import Store
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.spec import ModelSpec


def start_model(spec: ModelSpec, reporter: Reporter) -> ChatModel:
    model = ChatModel(spec, reporter)
    Store().remember(spec.name)
    info = model.engine.info
    for line in describe_plan(info.plan):
        reporter.note(line)
    for topic, fact in describe_features(spec, info.provision, model.prompter.format_name).items():
        reporter.note(f"{topic}: {fact}")
    return model
