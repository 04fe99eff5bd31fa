"""The quantizations that a repository of GGUF files offers, whatever its publisher's way of naming them."""

from dataclasses import dataclass

from strata_cli.base.errors import StrataError
from strata_cli.packs.hub import RemoteFile, Repository
from strata_cli.packs.quants import quant_of
from strata_cli.packs.shards import is_draft_head_name, is_model_name, is_projector_name, model_stem, shard_names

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


def _choose_companion(files: list[RemoteFile], order: tuple[str, ...]) -> RemoteFile | None:
    ranks = {quant: rank for rank, quant in reversed(list(enumerate(order)))}
    return min(files, key=lambda file: (ranks.get(quant_of(file.path), len(order)), file.size), default=None)


def choose_head(repository: Repository, quant: str) -> RemoteFile | None:
    """The MTP head that goes best with a model of that quantization."""
    heads = [file for file in repository.files if file.path.lower().endswith(".gguf") and is_draft_head_name(file.path)]
    return _choose_companion(heads, (quant, *reversed(_COMPANION_ORDER)))


def list_variants(repository: Repository) -> list[Variant]:
    """Smallest first. A set with a shard missing is left out."""
    files = {file.path: file for file in repository.files if file.path.lower().endswith(".gguf")}
    projectors = [file for path, file in files.items() if is_projector_name(path)]
    others = (path for path, file in files.items() if is_model_name(path) and "imatrix" not in file.name)
    sets = [paths for path in others if (paths := shard_names(path))[0] == path and set(paths) <= files.keys()]
    quants = [quant_of(paths[0]) for paths in sets]
    variants = [
        Variant(
            quant if quants.count(quant) == 1 else model_stem(files[paths[0]].name),
            tuple(files[path] for path in paths),
            _choose_companion(projectors, _COMPANION_ORDER),
            choose_head(repository, quant),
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
