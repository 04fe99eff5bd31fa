"""What a reference to the Hub can be packed from, whether or not the Hub can be reached."""

from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs.borrowed_head import open_head_repository
from strata_cli.packs.checkpoints import HubSafetensors
from strata_cli.packs.convert.files import is_needed
from strata_cli.packs.hub import Offline, Repository, open_repository
from strata_cli.packs.hub_gguf import HubGguf
from strata_cli.packs.reference import HubReference
from strata_cli.packs.shards import is_draft_head_name, is_projector_name, shard_names
from strata_cli.packs.sources import Source
from strata_cli.packs.variants import Variant, choose_variant, list_variants

_ALWAYS_NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json")


def find_sizes(reference: HubReference, downloads: Path, reporter: Reporter) -> list[Source]:
    """Smallest first. There are several only if the reference leaves a choice."""
    repository = open_repository(reference.repository, reference.branch, reporter)
    variants = list_variants(repository)
    if offline := repository.offline:
        if lack := _what_the_cache_lacks(repository, offline, variants, reference):
            cause, _, advice = offline.reason.partition("\n")
            raise StrataError(f"{cause}\nThe Hub's cache has only part of it, and lacks {lack}.\n{advice}")
        reporter.notice(_offline_notice(offline, variants))
    if not variants:
        if reference.path and not is_needed(reference.path):
            raise StrataError(
                f"Strata converts only the model at the top of {repository.name}, and not {reference.path}.\n"
                "Download that folder, and pass its path."
            )
        return [HubSafetensors(repository, reference.quant, downloads)]
    chosen = choose_variant(repository.name, variants, reference.quant, reference.path)
    heads = None if variants[0].draft else open_head_repository(repository.name, reporter)
    return [HubGguf(repository, variant, downloads, heads) for variant in ([chosen] if chosen else variants)]


def _what_the_cache_lacks(
    repository: Repository, offline: Offline, variants: list[Variant], reference: HubReference
) -> str:
    if variants:
        try:
            choose_variant(repository.name, variants, reference.quant, reference.path)
        except StrataError:
            return f"all or some of {reference.path or reference.quant}"
        return ""
    paths = {file.path for file in repository.files}
    weights = [path for path in paths if is_needed(path) and path.endswith(".safetensors")]
    shards = [shard for path in paths for shard in shard_names(path)]
    if not weights:
        return min(set(shards) - paths, default="the weights")
    index = ["model.safetensors.index.json"] if "model.safetensors" not in weights else []
    needed = {*_ALWAYS_NEEDED, *index, *shards, *filter(is_needed, offline.absent or ())}
    return ", ".join(sorted(needed - paths)[:5])


def _offline_notice(offline: Offline, variants: list[Variant]) -> str:
    start = offline.reason.partition("\n")[0] + " Using what the Hub's cache holds."
    redo = "To get the rest, remove the pack and make it again online."
    if offline.absent is None:
        return f"{start} That may lack other sizes, a projector, an MTP head or a chat template. {redo}"
    lacks = {
        "the projector": any(map(is_projector_name, offline.absent)) and variants and not variants[0].projector,
        "the MTP head": any(map(is_draft_head_name, offline.absent)) and variants and not variants[0].draft,
    }
    missing = " and ".join(name for name, is_missing in lacks.items() if is_missing)
    return f"{start} It lacks {missing}. {redo}" if missing else start
