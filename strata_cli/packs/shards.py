"""A model as one GGUF file or a set of shards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import Header, TensorInfo, read_header
from strata_cli.packs.roles import why_unusable

_SHARD = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf|\.safetensors)", re.IGNORECASE
)
_PIECE = re.compile(r"(?P<whole>.+\.gguf)\.part\d+of(?P<count>\d{1,3})", re.IGNORECASE)
DRAFT_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")  # DSpark's files say dflash


@dataclass(frozen=True)
class ShardSet:
    paths: tuple[Path, ...]
    headers: tuple[Header, ...]

    @property
    def header(self) -> Header:
        """The first shard's, which has the model's settings."""
        return self.headers[0]

    @property
    def tensors(self) -> list[TensorInfo]:
        return [tensor for header in self.headers for tensor in header.tensors]


def shard_names(name: str) -> list[str]:
    """The names of all the files in the set that `name` belongs to."""
    match = _SHARD.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def model_stem(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return match["stem"] if match else PurePath(name).stem


def is_projector_name(name: str) -> bool:
    return "mmproj" in PurePath(name).name.lower()


def _is_marked(path: str, kinds: str) -> bool:
    """Whether a file's name starts with one of these words, or it is in a folder so named."""
    return bool(re.search(rf"(^|/)({kinds})(/|[-_.][^/]*$)", path, re.IGNORECASE))


def is_draft_head_name(path: str) -> bool:
    """Of an MTP head. `path` is relative to the repository or folder."""
    return _is_marked(path, "mtp")


def is_model_name(path: str) -> bool:
    """As against the files that come with one, among them kinds of draft head that Strata can't run."""
    return not (is_projector_name(path) or _is_marked(path, "mtp|eagle3|dflash|dspark"))


def _refuse_piece(path: Path) -> None:
    if match := _PIECE.fullmatch(path.name):
        whole, count = match["whole"], int(match["count"])
        pieces = [f"{whole}.part{number}of{count}" for number in range(1, count + 1)]
        raise StrataError(
            f"{path} is one piece of a file that was cut in {count}. Join the pieces first:\n"
            f"  cat {' '.join(pieces)} > {whole}\n(on Windows: copy /b {'+'.join(pieces)} {whole})"
        )


def _holds_no_model(path: Path) -> bool:
    try:
        return why_unusable(read_header(path)) is not None
    except StrataError:  # it may be the model that is meant, and damaged
        return False


def find_model_file(folder: Path) -> Path | None:
    """A file of the one GGUF model in a folder, or None if it has none."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    ggufs = [path for path in files if path.suffix.lower() == ".gguf"]
    models = {shard_names(p.name)[0]: p for p in ggufs if is_model_name(p.name)}
    if len(models) > 1:
        models = {name: path for name, path in models.items() if not _holds_no_model(path)}
    if len(models) > 1:
        raise StrataError(f"{folder} holds several models. Pass one of them:\n  " + "\n  ".join(models))
    pieces = (path for path in files if _PIECE.fullmatch(path.name))
    return next(iter(models.values()), None) or next(pieces, None) or next(iter(ggufs), None)


def _check_belong_together(paths: Sequence[Path], headers: Sequence[Header]) -> None:
    advice = "Download all the shards from the same release."
    owners: dict[str, Path] = {}
    total = headers[0].number("split.tensors.count")
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        number, count = header.number("split.no"), header.number("split.count") or 1
        if (number, count) != (index, len(paths)):
            raise StrataError(
                f"{path} says that it is shard {number + 1} of {count}, but is named as {index + 1} of {len(paths)}.\n"
                f"Give it back its name, ending in -{number + 1:05}-of-{count:05}.gguf, next to the other shards."
            )
        if header.number("split.tensors.count") != total:
            raise StrataError(f"{path} belongs to a different model than {paths[0].name}.\n{advice}")
        for tensor in header.tensors:
            if owners.setdefault(tensor.name, path) != path:
                raise StrataError(f"{path} repeats {tensor.name} from {owners[tensor.name].name}.\n{advice}")
    if len(paths) > 1 and len(owners) != total:
        raise StrataError(f"The shards of {paths[0]} hold {len(owners)} tensors and should hold {total}.\n{advice}")


def open_shards(path: Path) -> ShardSet:
    """Opens the whole set that a file belongs to, and checks that all of it is there."""
    _refuse_piece(path)
    paths = [path.with_name(name) for name in shard_names(path.name)]
    for number, shard in enumerate(paths, 1):
        if len(paths) > 1 and not shard.exists():
            raise StrataError(f"Shard {number} of {len(paths)} is missing: {shard}\nPut it next to the others.")
    headers = [read_header(shard) for shard in paths]
    _check_belong_together(paths, headers)
    if reason := why_unusable(headers[0]):
        raise StrataError(f"{path} is {reason}")
    if headers[0].architecture in DRAFT_ARCHITECTURES:
        raise StrataError(f"{path} is a draft head, not a model.\nPass the model that it was made for.")
    if not headers[0].architecture or not any(header.tensors for header in headers):
        raise StrataError(f"{path} is a GGUF file with no model in it.\nPass the file that has the weights.")
    return ShardSet(tuple(paths), tuple(headers))
