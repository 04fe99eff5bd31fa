"""The quantizations that a repository of GGUF files offers, whatever its publisher's way of naming them."""

import re
from dataclasses import dataclass

from strata_cli.base.errors import StrataError
from strata_cli.packs.hub import RemoteFile, Repository
from strata_cli.packs.shards import is_draft_head_name, is_model_name, is_projector_name, model_stem, shard_names

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}){0,2}|BF16|FP?16|FP?32|[MN][XV]FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# For a projector or a draft head, when there is a choice: small next to the model, and as good as exact.
_COMPANION_ORDER = ("F16", "BF16", "Q8_0")


@dataclass(frozen=True)
class Variant:
    quant: str
    shards: tuple[RemoteFile, ...]
    projector: RemoteFile | None
    draft: RemoteFile | None

    @property
    def files(self) -> list[RemoteFile]:
        return [*self.shards, *(file for file in (self.projector, self.draft) if file)]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def quant_of(path: str) -> str:
    """The last quantization that a path names, or else the file's name."""
    found = _QUANT.findall(path)
    return str(found[-1].upper()) if found else model_stem(path.rsplit("/", 1)[-1])


def _choose_companion(files: list[RemoteFile], order: tuple[str, ...]) -> RemoteFile | None:
    ranks = {quant: rank for rank, quant in reversed(list(enumerate(order)))}
    return min(files, key=lambda file: (ranks.get(quant_of(file.path), len(order)), file.size), default=None)


def list_variants(repository: Repository) -> list[Variant]:
    """Smallest first. A set with a shard missing is left out."""
    files = {file.path: file for file in repository.files if file.path.lower().endswith(".gguf")}
    projectors = [file for path, file in files.items() if is_projector_name(path)]
    drafts = [file for path, file in files.items() if is_draft_head_name(path)]
    others = (path for path, file in files.items() if is_model_name(path) and "imatrix" not in file.name)
    sets = [paths for path in others if (paths := shard_names(path))[0] == path and set(paths) <= files.keys()]
    quants = [quant_of(paths[0]) for paths in sets]
    variants = [
        Variant(
            quant if quants.count(quant) == 1 else model_stem(files[paths[0]].name),
            tuple(files[path] for path in paths),
            _choose_companion(projectors, _COMPANION_ORDER),
            _choose_companion(drafts, (quant, *reversed(_COMPANION_ORDER))),
        )
        for quant, paths in zip(quants, sets, strict=True)
    ]
    return sorted(variants, key=lambda variant: variant.size)


def choose_variant(repository: str, variants: list[Variant], quant: str | None, path: str | None) -> Variant | None:
    """The variant that was asked for. None if there are several and none was."""
    if path:
        inside = [v for v in variants if any(f"{shard.path}/".startswith(f"{path}/") for shard in v.shards)]
        if not inside:
            raise StrataError(f"{repository} has no model at {path}.\n`strata pack {repository}` lists what it has.")
        variants = inside
    if quant is None:
        return variants[0] if len(variants) == 1 else None
    for wanted in (quant.upper(), f"UD-{quant.upper()}"):
        for variant in variants:
            if variant.quant.upper() == wanted:
                return variant
    raise StrataError(f"{repository} has no {quant}.\nChoose one of: {', '.join(v.quant for v in variants)}.")
