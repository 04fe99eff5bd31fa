"""What `strata models show` says of a pack."""

import math
from collections import Counter
from collections.abc import Iterator

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import sampling_sources
from strata_cli.base.settings import resolve
from strata_cli.base.text import format_size
from strata_cli.chat.chat_model import template_source
from strata_cli.chat.prompt.prompter import format_name_of
from strata_cli.llama.parent.isolated import measured_plan
from strata_cli.packs.generation_config import NAME as GENERATION_CONFIG
from strata_cli.packs.manifest import Pack
from strata_cli.packs.names import require_answering_name
from strata_cli.packs.store import Store
from strata_cli.packs.tool_names import split_tool
from strata_cli.planning.plan import describe_plan
from strata_cli.planning.spec import ModelSpec, model_spec


def find_pack(name: str | None) -> Pack:
    store = Store()
    if not name and store.last_used_name() not in store.names():
        raise StrataError("No pack has been used yet.\nName one: `strata models` lists them.")
    return store.require(require_answering_name(name or store.last_used_name(), store))


def _architecture(spec: ModelSpec) -> str:
    shape = spec.shape
    experts = f"{shape.experts} experts a layer, {shape.experts_used} used" if shape.experts else "dense"
    traits = {"hybrid": shape.recurrent, "MTP head": bool(shape.draft_layers), "sees pictures": bool(spec.projector)}
    facts = [spec.shards.header.architecture, f"{len(shape.layers)} layers", experts]
    return ", ".join(facts + [trait for trait, has in traits.items() if has])


def _weights(spec: ModelSpec) -> int:
    return sum(math.prod(tensor.shape) for tensor in spec.shards.tensors)


def _sizes(pack: Pack, spec: ModelSpec) -> str:
    count, shape = _weights(spec), spec.shape
    parameters = f"{count / 1e9:,.1f} billion" if count >= 1e9 else f"{count / 1e6:,.1f} million"
    parts = {"experts": shape.expert_bytes, "n-gram table": shape.table_bytes, "projector": shape.projector_bytes}
    listing = ", ".join(f"{part} {format_size(size)}" for part, size in parts.items() if size)
    on_disk = f"{format_size(pack.size)} on disk"
    if listing:
        on_disk += f" ({listing})"
    return f"{parameters} parameters, {on_disk}\nEach token reads {format_size(shape.bytes_per_token)}"


def _quantization(pack: Pack, spec: ModelSpec) -> str:
    sizes = Counter[str]()
    for tensor in spec.shards.tensors:
        sizes[tensor.type] += tensor.size
    listing = ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.most_common())
    bits = f"{8 * sizes.total() / max(_weights(spec), 1):.1f} bits a weight ({listing})"
    return f"{pack.manifest.quant}, {bits}" if pack.manifest.quant else bits


def _format(spec: ModelSpec) -> str:
    own = spec.shards.header.metadata.get("tokenizer.chat_template")
    origin = spec.options.chat_template or ("its own chat template" if own else "a plain template: it has none")
    return f"{format_name_of(template_source(spec, Reporter()))}, from {origin}"


def _sampling(pack: Pack, spec: ModelSpec) -> str:
    tool, _ = split_tool(pack.manifest.source)
    labels = {GENERATION_CONFIG: f"its parameters in {tool.label}"} if tool else {}
    return "\n".join(
        ", ".join(f"{name} {value:g}" for name, value in values.items()) + f" ({labels.get(source, source)})"
        for source, values in sampling_sources(spec.options, spec.shards.header.metadata, pack.sampling).items()
    )


def describe_pack(pack: Pack) -> Iterator[tuple[str, str]]:
    """The plan comes last, since it takes a moment."""
    yield "Name", pack.name
    yield "Source", pack.manifest.source + (f" at {pack.manifest.revision[:12]}" if pack.manifest.revision else "")
    if pack.manifest.tool_names:
        yield "Answers to", ", ".join(pack.manifest.tool_names)
    yield "Files", "\n".join(str(pack.locate(file)) for file in pack.manifest.files)
    if pack.manifest.role != "chat":
        yield "Architecture", f"{pack.manifest.architecture}, for {pack.manifest.role}"
        return
    spec = model_spec(pack, resolve(EngineOptions, {}))
    yield "Architecture", _architecture(spec)
    yield "Size", _sizes(pack, spec)
    yield "Quantization", _quantization(pack, spec)
    yield "Context", f"trained for {spec.shape.trained_context:,} tokens"
    yield "Format", _format(spec)
    yield "Sampling", _sampling(pack, spec)
    try:
        yield "Plan", "\n".join(describe_plan(measured_plan(spec)))
    except StrataError as error:
        yield "Plan", str(error)
