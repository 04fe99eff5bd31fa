"""A model in another tool's store, and what the readers of those stores share."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.progress import Reporter
from strata_cli.packs.manifest import Pack, Role
from strata_cli.packs.shards import is_model_name, shard_names
from strata_cli.packs.tool_names import Tool

Record = TypeVar("Record", bound=BaseModel)

MAX_RECORD_BYTES = 32 * 2**20


@dataclass(frozen=True)
class FoundModel:
    tool: Tool
    key: str  # the name that stays its own, whatever else the tool downloads
    names: tuple[str, ...]  # all that the tool knows it by, the usual one first
    path: Path  # its first shard, or a folder of safetensors
    title: str  # to name a pack after
    companions: tuple[tuple[Role, Path], ...] = ()
    repository: str = ""  # on the Hub, if the store shows where it came from
    hashes: Mapping[Path, str] = field(default_factory=dict)  # SHA-256, where the store keeps it
    sampling: Mapping[str, float] = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # a sentence for each thing that the tool applies and a pack doesn't
    problem: str = ""  # why Strata can't run it, and what to do

    @property
    def origin(self) -> str:
        """Means this model and no other, wherever a model can be named."""
        return f"{self.tool}:{self.key}"

    @property
    def is_checkpoint(self) -> bool:
        return os.path.isdir(self.path)

    def is_packed_as(self, pack: Pack) -> bool:
        """A model in the Hub's cache is mostly packed by its repository's name, and then has that for its source."""
        manifest = pack.manifest
        if self.tool is Tool.HUB_CACHE and not manifest.replaced:
            size = "" if self.is_checkpoint else f":{manifest.quant}"
            if manifest.source == str(self.path) or f"{manifest.source}{size}".lower() == self.key.lower():
                return True
        return manifest.source == self.origin


def read_record(path: Path, kind: type[Record], reporter: Reporter) -> Record | None:
    """One of a tool's JSON files. None if it is absent, or unreadable, which is reported."""
    if not os.path.isfile(path):
        return None
    try:
        return kind.model_validate_json(read_text(path, MAX_RECORD_BYTES))
    except StrataError as error:
        reporter.notice(str(error))
    except ValidationError:
        reporter.notice(f"{path} is passed over: it is damaged, or in a form that Strata doesn't know.")
    return None


def files_under(folder: Path, depth: int, reporter: Reporter) -> Iterator[Path]:
    """The files up to `depth` folders down, less hidden ones. Links are followed, so the depth also ends a loop."""
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return
    except ValueError:  # a crash can leave a tool's settings full of zeros
        reporter.notice(f"Can't look for models in {str(folder)[:40]!r}, which is no path. Check that tool's settings.")
        return
    except OSError as error:
        reporter.notice(f"Can't look for models in {folder}: {error.strerror}. Give your account access to it.")
        return
    for path in entries:
        if os.path.isfile(path):
            yield path
        elif depth:
            yield from files_under(path, depth - 1, reporter)


def starts_a_model(path: str) -> bool:
    """Whether a path inside a repository is named as a GGUF model, or as the first shard of one."""
    is_model = path.lower().endswith(".gguf") and is_model_name(path) and "imatrix" not in path.rpartition("/")[2]
    return is_model and shard_names(path)[0] == path
