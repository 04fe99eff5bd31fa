"""`strata bench --gpu-check`: checks and times each expert engine, on a model that it writes for the purpose."""

import platform
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.files import require_space
from strata_cli.base.folders import data_folder
from strata_cli.base.json_values import Json
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.base.text import format_size
from strata_cli.bench.baseline import describe_generic, unused_instructions
from strata_cli.bench.shaped_model import Geometry, write_shaped_model
from strata_cli.llama.parent.isolated import inspect_installation, measure_gpu_engine
from strata_cli.llama.parent.logit_error import LARGEST_ERROR, logit_error
from strata_cli.packs.shards import open_shards
from strata_cli.planning.machine import Machine, processor_name
from strata_cli.planning.plan import GIB, MIB
from strata_cli.planning.shape import model_shape
from strata_cli.planning.spec import ModelSpec

FORMAT = 1
_CACHED_SHARE = 0.15  # as on a 12 GB card with the whole model
_PREFILL = 2048
_ENGINES: dict[str, dict[str, Any]] = {
    "plain": {"backend": "ggml", "expert_engine": "llama", "expert_cache": "off"},  # the others' reference
    "llama": {"backend": "strata", "expert_engine": "llama"},
    "strata": {"backend": "strata", "expert_engine": "strata"},
}


def fitting_geometry(machine: Machine) -> Geometry:
    """The largest test model that fits. Every layer costs the same, so 16 tell as much as the real model's 48."""
    vram = sum(gpu.free for gpu in machine.gpus) - 2 * GIB  # for buffers and the reserve
    for geometry in [*(Geometry(layers) for layers in (16, 12, 8, 4)), Geometry(4, 128, vocabulary=32_768)]:
        on_gpu = geometry.dense_bytes + geometry.expert_bytes * (_CACHED_SHARE + 1 / geometry.layers)
        if on_gpu < vram and geometry.expert_bytes + geometry.dense_bytes < machine.ram / 2:
            break
    return geometry


def _spec(path: Path, geometry: Geometry, options: EngineOptions) -> ModelSpec:
    shards, cache = open_shards(path), options.expert_cache
    least = geometry.expert_bytes * 48 / geometry.experts  # llama.cpp's cache wants four tokens' worth
    cache = cache if cache.isdigit() else str(int(max(geometry.expert_bytes * _CACHED_SHARE, least)) // MIB + 1)
    prefill = min(options.prefill or _PREFILL, 8192)
    options = replace(options, expert_cache=cache, prefill=prefill, max_context=3 * prefill + 1024, parallel=1, spec=0)
    return ModelSpec(path.stem, shards, None, None, model_shape(shards.headers), options, path.parent, Sampling())


def _engines_for(machine: Machine) -> list[str]:
    """Strata's is for CUDA alone. There, one that can't run is a fault to report."""
    is_cuda = all(gpu.name.startswith("CUDA") for gpu in machine.gpus)
    return [name for name in _ENGINES if is_cuda or name != "strata"]


def _measure(spec: ModelSpec, name: str) -> Json:
    """In a process of its own, since a crash is one of the things to report."""
    try:
        found = measure_gpu_engine(replace(spec, options=replace(spec.options, **_ENGINES[name])))
    except StrataError as error:
        return {"problem": str(error).splitlines()[0]}
    if name != "plain" and found["engine"] != name:
        return {"problem": " ".join(found["notices"]) or "the plan has no room for its cache"}
    return found


def _judge(results: dict[str, Json]) -> None:
    logits = {name: result.pop("logits") for name, result in results.items() if "logits" in result}
    for name in logits if "plain" in logits else ():
        error = max(logit_error(expected, logits[name][kind]) for kind, expected in logits["plain"].items())
        results[name]["logit_error"] = min(error, 99.0)
        if not error <= LARGEST_ERROR:
            results[name]["problem"] = "Its logits are wrong."


def check_gpu(options: EngineOptions, reporter: Reporter, geometry: Geometry | None = None) -> Json:
    found = inspect_installation(options.rpc)
    if not found.machine.gpus:
        raise StrataError("There is no GPU to check.\nIf this computer has one, `strata doctor` says why it is unused.")
    geometry, results = geometry or fitting_geometry(found.machine), {}
    data_folder().mkdir(parents=True, exist_ok=True)
    require_space(data_folder(), geometry.expert_bytes + geometry.dense_bytes, "the check's model")
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=data_folder()) as folder:
        path = Path(folder, "shaped.gguf")
        with reporter.task(f"Writing a model of {format_size(geometry.expert_bytes + geometry.dense_bytes)}"):
            write_shaped_model(path, geometry)
        spec = _spec(path, geometry, options)
        for name in _engines_for(found.machine):
            with reporter.task(f"Running {name}"):
                results[name] = _measure(spec, name)
    _judge(results)
    return {
        "format": FORMAT,
        "passed": not any("problem" in result for result in results.values()),
        "system": {"strata": strata_cli.__version__, "os": platform.platform(), "processor": processor_name()},
        "installation": asdict(found),
        "ggml_lacks": unused_instructions(found),
        "model": asdict(geometry) | {"cache_mib": int(spec.options.expert_cache)},
        "engines": results,
    }


def _table(engines: Json) -> Iterator[str]:
    timed = {name: result for name, result in engines.items() if "tokens_per_second" in result}
    rows = {
        "": list(timed),
        "logit error": [f"{result.get('logit_error', float('nan')):.3f}" for result in timed.values()],
    }
    for workload in next(iter(timed.values()))["tokens_per_second"] if timed else ():
        rows[f"{workload}, tok/s"] = [f"{result['tokens_per_second'][workload]:.1f}" for result in timed.values()]
    for label, cells in rows.items():
        yield f"{label:28}" + "".join(f"{cell:>10}" for cell in cells)


def describe(report: Json) -> str:
    """Plain text, to paste into a bug report."""
    system, found, model = report["system"], report["installation"], report["model"]
    machine = found["machine"]
    lines = [
        f"Strata {system['strata']}, llama-cpp-python {found['llama_version']}, {system['os']}",
        f"CPU: {system['processor']}, {machine['cores']} cores, {format_size(machine['ram'])} of RAM free",
        f"Kernels: {found['kernels'] or found['kernels_problem']}",
        f"ggml: {' '.join(found['features'].split())}",
        *(
            f"{gpu['name']}: {gpu['description']}, {format_size(gpu['free'])} of {format_size(gpu['total'])} free"
            for gpu in machine["gpus"]
        ),
        f"Model: {model['layers']} layers of {model['experts']} experts, with a cache of {model['cache_mib']} MiB",
        "",
        *_table(report["engines"]),
        "",
    ]
    if report["ggml_lacks"]:
        lines.append(describe_generic(report["ggml_lacks"]))
    for name, result in report["engines"].items():
        counters = ", ".join(f"{key} {value}" for key, value in result.get("counters", {}).items() if value)
        details = [result.get("problem"), *result.get("notices", ()), *result.get("plan", ()), counters]
        lines += [f"{name}: {detail}" for detail in details if detail]
    return "\n".join([*lines, "", "Every engine gave the right logits." if report["passed"] else "The check failed."])
