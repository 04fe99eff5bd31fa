"""How the names that other tools give their models are written. `TOOL:NAME` says whose is meant."""

import re
from collections.abc import Iterable
from enum import StrEnum


class Tool(StrEnum):
    OLLAMA = "ollama"
    LM_STUDIO = "lmstudio"
    LLAMA_CPP = "llama.cpp"
    HUB_CACHE = "hub-cache"

    @property
    def label(self) -> str:
        return {Tool.OLLAMA: "Ollama", Tool.LM_STUDIO: "LM Studio", Tool.HUB_CACHE: "the Hub's cache"}.get(self, self)


def split_tool(text: str) -> tuple[Tool | None, str]:
    prefix, colon, name = text.strip().partition(":")
    tool = next((tool for tool in Tool if colon and tool == prefix.lower()), None)
    return (tool, name) if tool else (None, text.strip())


def spellings(name: str) -> tuple[str, str]:
    """As it was given, and then with the tag that Ollama and llama.cpp let one leave out. Both are in lower case."""
    return name.lower(), f"{name.lower()}:latest"


def is_called(text: str, names: Iterable[str]) -> bool:
    return any(name.lower() in spellings(text) for name in names)


def family_of(name: str) -> str:
    """Without the size: `llama3.2` of `llama3.2:3b`, and `qwen3-8b` of `qwen3-8b@q8_0`."""
    return re.split("[:@]", name.lower(), maxsplit=1)[0]
