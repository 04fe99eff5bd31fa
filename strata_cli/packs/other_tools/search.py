"""Finds a model in other tools' stores by the name that its owner knows."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.other_tools.found import FoundModel
from strata_cli.packs.other_tools.hub_cache import hub_cache_models
from strata_cli.packs.other_tools.llama_cpp import llama_cpp_models
from strata_cli.packs.other_tools.lm_studio import lm_studio_models
from strata_cli.packs.other_tools.ollama import ollama_models
from strata_cli.packs.tool_names import Tool, family_of, spellings, split_tool

_READERS: dict[Tool, Callable[[Reporter], Iterator[FoundModel]]] = {
    Tool.OLLAMA: ollama_models,
    Tool.LM_STUDIO: lm_studio_models,
    Tool.LLAMA_CPP: llama_cpp_models,
    Tool.HUB_CACHE: hub_cache_models,
}
# Those whose plain names mean a model on this disk. A repository's means its files as the Hub has them now.
NAMING_TOOLS = (Tool.OLLAMA, Tool.LM_STUDIO, Tool.LLAMA_CPP)
_MOST_NAMED = 8  # in an error


def found_models(reporter: Reporter, tools: Iterable[Tool] = Tool) -> list[FoundModel]:
    """No weights and no headers are read. Where a tool has a name in two places, the one that it prefers counts."""
    models: dict[str, FoundModel] = {}
    for tool in tools:
        for model in _READERS[tool](reporter):
            models.setdefault(model.origin.lower(), model)
    return list(models.values())


def models_to_search(text: str, reporter: Reporter) -> list[FoundModel]:
    if tool := split_tool(text)[0]:
        return found_models(reporter, [tool])
    if text.lower() in SHORT_NAMES:
        return []
    return found_models(reporter, NAMING_TOOLS)


def models_called(text: str, models: Sequence[FoundModel]) -> list[FoundModel]:
    tool, name = split_tool(text)
    for spelling in spellings(name):
        called = [model for model in models if tool in (None, model.tool) and spelling in map(str.lower, model.names)]
        if called:
            return called
    return []


def _listing(models: Sequence[FoundModel]) -> str:
    return "".join(f"\n  {model.origin}" for model in models[:_MOST_NAMED])


def find_model_called(text: str, reporter: Reporter) -> FoundModel | None:
    """None if the text may mean something else, such as a repository."""
    models = models_to_search(text, reporter)
    called = models_called(text, models)
    if len(called) > 1:
        raise StrataError(f"{text} could be several models on this disk. Name one of them:{_listing(called)}")
    if called:
        return called[0]
    tool, name = split_tool(text)
    relatives = [model for model in models if family_of(name) in map(family_of, model.names)]
    could_be_on_hub = not tool and ("/" in name or family_of(name) in SHORT_NAMES)
    if relatives and not could_be_on_hub:
        raise StrataError(f"There is no {text} on this disk. These come closest:{_listing(relatives)}")
    if tool:
        raise StrataError(f"{tool.label} has no {name} on this disk.\n`strata pack` lists what it has.")
    return None


def copies_of(repository: str, reporter: Reporter) -> list[FoundModel]:
    """The GGUF models on this disk that came from a repository, or that go by its short name."""
    short_names = {name for name, source in SHORT_NAMES.items() if source.lower() == repository.lower()}
    return [
        model
        for model in found_models(reporter)
        if (model.repository.lower() == repository.lower() or family_of(model.names[0]) in short_names)
        and not model.is_checkpoint
    ]
