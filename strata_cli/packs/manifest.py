"""A pack: a folder whose pack.json says which files make up a model."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from strata_cli.base.errors import RequestError, StrataError
from strata_cli.base.files import read_text, write_atomically
from strata_cli.base.ownership import is_own, json_starting_with
from strata_cli.packs.convert.files import checkpoint_files
from strata_cli.packs.generation_config import check_sampling
from strata_cli.packs.roles import PackRole, role_of
from strata_cli.packs.shards import ShardSet, open_shards

FORMAT = 1
MANIFEST_NAME = "pack.json"
PROFILE_NAME = "profile.json"

Role = Literal["model", "projector", "draft"]

is_profile = json_starting_with("format", "model", "counts")
_starts_as_manifest = json_starting_with("format", "source")
_MANIFEST_START = b'{\n  "format": 1,\n  "source":'
_ROLE_WORDS = {"chat": "a chat model", "embedding": "an embedding model", "reranking": "a reranking model"}
_ADVICE = {
    "chat": "Name one that `strata models` lists. Its server also answers /v1/embeddings and /v1/rerank for this one.",
    "embedding": "Name one that `strata models` lists, or get one with `strata pack minilm`.",
    "reranking": "Name one that `strata models` lists, or pack a reranker's GGUF.",
}


class NewerPackError(StrataError):
    """A manifest in a format that this version can't read."""


class PackFile(BaseModel, frozen=True):
    role: Role
    path: str  # inside the pack if relative. An absolute path is someone else's file, which Strata only reads.
    size: int
    sha256: str | None = None
    sample_sha256: str | None = None  # of parts of someone else's file, to know it again if it moves


# A file's size, and the times in nanoseconds at which it was last written and last changed in any way.
Stamp = tuple[int, int, int]


def stamp_from(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_of(paths: Iterable[Path]) -> dict[str, Stamp]:
    return {str(path): stamp_from(path.stat()) for path in paths}


def is_manifest(start: bytes) -> bool:
    """Whether a file starts as Strata's pack.json does, even if it is cut short or damaged further on."""
    return _starts_as_manifest(start) or (bool(start) and _MANIFEST_START.startswith(start))


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    source: str  # an absolute path, a Hub repository, or TOOL:NAME for a model in another tool's store
    revision: str | None = None
    branch: str | None = None  # the branch, tag or commit that was asked for, unless it was the default
    quant: str | None = None
    with_companions: bool = False  # the source's folder was asked for, with any projector and head that it holds
    earlier_name: str = ""  # the name that it had, if its source changed and a newer pack took that
    tool_names: tuple[str, ...] = ()  # what that other tool calls it
    renamed_from: tuple[str, ...] = ()  # the names that it had before the user gave it another
    architecture: str
    role: PackRole = "chat"
    files: tuple[PackFile, ...]
    sampling: dict[str, int | float] = {}  # from the publisher's generation_config.json
    end_tokens: tuple[int, ...] = ()  # from there too
    stamps: dict[str, Stamp] = {}  # of a local source's files when it was packed, by path

    @property
    def is_of_folder(self) -> bool:
        """Whether a local GGUF was packed by its folder. Older manifests show it only by a projector or a head."""
        is_local_gguf = self.source == self.files[0].path
        return is_local_gguf and (self.with_companions or any(file.role != "model" for file in self.files))

    @property
    def local_source(self) -> Path | None:
        """The file or folder that was asked for. None for a Hub repository, and for another tool's model."""
        if not os.path.isabs(self.source):
            return None
        return Path(self.source).parent if self.is_of_folder else Path(self.source)

    def describes(self, file: PackFile, status: os.stat_result) -> bool:
        """Whether a file is as it was when it was packed, as far as can be told without reading it."""
        stamp = stamp_from(status)
        return status.st_size == file.size and self.stamps.get(file.path, stamp) == stamp

    @property
    def replaced(self) -> bool:
        return bool(self.earlier_name)

    def save(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST_NAME, json.dumps(self.model_dump(), indent=2) + "\n")


@dataclass(frozen=True)
class Pack:
    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files)

    @property
    def sampling(self) -> Mapping[str, float]:
        """What the publisher recommends outside the GGUF, by the names of Sampling's fields."""
        return self.manifest.sampling

    def locate(self, file: PackFile) -> Path:
        path = self.folder / file.path
        if not path.exists() and self.manifest.tool_names:
            raise StrataError(
                f"The pack {self.name} needs {path}, which its tool has updated, moved or deleted.\n"
                f"`strata pack {self.name}` looks for the model again."
            )
        if not path.exists():
            raise StrataError(
                f"The pack {self.name} needs {path}, which has been moved or deleted.\n"
                f"Put it back, or run `strata models remove {self.name}` and pack the model again."
            )
        return path

    def has(self, role: Role) -> bool:
        return any(file.role == role for file in self.manifest.files)

    def has_every_file(self) -> bool:
        return all((self.folder / file.path).exists() for file in self.manifest.files)

    def paths(self, role: Role) -> list[Path]:
        return [self.locate(file) for file in self.manifest.files if file.role == role]

    def shards(self, role: PackRole = "chat") -> ShardSet:
        """Opens the weights, and refuses them if they have another role. It trusts the files, not the manifest."""
        shards = open_shards(self.paths("model")[0])
        if (actual := role_of(shards.headers)) != role:
            raise StrataError(
                f"{self.name} is {_ROLE_WORDS[actual]}, and {_ROLE_WORDS[role]} is needed here.\n{_ADVICE[role]}"
            )
        return shards

    def is_behind_checkpoint(self) -> bool:
        """Whether it is a conversion of a folder that is known to have changed since."""
        folder = self.manifest.local_source
        if not (folder and self.manifest.quant and self.manifest.stamps) or self.manifest.replaced:
            return False
        try:
            now, then = stamps_of(checkpoint_files(folder)), self.manifest.stamps
        except OSError:  # the folder may have been deleted, and the pack still works
            return False
        if any(path.endswith(".safetensors") for path in now):
            return now != then
        # Deleting the weights to save space is no change: only the files that are left count.
        return any(then.get(path) != stamp for path, stamp in now.items())

    def is_untouched(self, file: PackFile) -> bool:
        """Whether a file has the size on record, and has not been written since the manifest was."""
        try:
            status, manifest_status = (self.folder / file.path).stat(), (self.folder / MANIFEST_NAME).stat()
        except OSError:
            return False
        return status.st_size == file.size and status.st_mtime_ns <= manifest_status.st_mtime_ns

    def untouched_files(self) -> dict[str | None, Path]:
        """The paths of the untouched files, by SHA-256. Files with no hash on record are left out."""
        files = (file for file in self.manifest.files if file.sha256 and self.is_untouched(file))
        return {file.sha256: self.folder / file.path for file in files}


def holds_pack(folder: Path) -> bool:
    """Whether the folder's pack.json is Strata's. Other programs use that name too."""
    if is_own(folder / MANIFEST_NAME, is_manifest):
        return True
    try:
        read_pack(folder)
    except StrataError:
        return False
    return True


def _damaged(path: Path) -> StrataError:
    if is_own(path, is_manifest):
        return StrataError(
            f"{path} is damaged.\nRun `strata models remove {path.parent.name}` and pack the model again."
        )
    return StrataError(
        f"{path} is damaged, or is not Strata's.\nIf it was a pack, delete its folder and pack the model again."
    )


def read_pack(folder: Path) -> Pack:
    path = folder / MANIFEST_NAME
    try:
        stored = json.loads(read_text(path, 2**20))
        if stored["format"] > FORMAT:
            raise NewerPackError(f"{path} has format {stored['format']}, from a newer Strata. Update Strata to use it.")
        manifest = Manifest.model_validate(stored)
        check_sampling(manifest.sampling)
    except (ValueError, KeyError, TypeError, RecursionError, ValidationError, RequestError):
        raise _damaged(path) from None
    if not any(file.role == "model" for file in manifest.files):
        raise _damaged(path)
    return Pack(folder, manifest)
