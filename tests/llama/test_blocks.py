"""Each shape of expert block, on the kernels and on the tiers, against ggml's own computation of it."""

import math

import numpy as np
import pytest

from strata_cli.planning.plan import GIB, MIB
from tests.support.engines import spec_of
from tests.support.families import FAMILIES, write_family
from tests.support.logits import logits_of_each
from tests.support.rpc_device import rpc_device
from tests.support.tiny import USED

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", FAMILIES)]

TEXT = "Pack my box with five dozen liquor jugs, and then sphinx of black quartz, judge my vow!"[:64]
BATCHES = (40, 1, 1, 2, 4)  # a prompt, single tokens and draft windows


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns each family's logits and counters."""
    folder = tmp_path_factory.mktemp("families")
    paths = [write_family(folder, name) for name in FAMILIES]

    def plan_for(path, ram_share=None, cache_share=None, **options):
        size = spec_of(path).shape.expert_bytes
        if cache_share:
            options["expert_cache"] = str(math.ceil(cache_share * size / MIB))
        return spec_of(path, spec=0, max_context=256, ram_budget_gib=ram_share and ram_share * size / GIB, **options)

    def run_all(**options):
        specs = [plan_for(path, **options) for path in paths]
        results = zip(FAMILIES, specs, logits_of_each(specs, TEXT, BATCHES), strict=True)
        return {name: (logits, counters, spec.shape) for name, spec, (logits, counters, _) in results}

    return run_all


@pytest.fixture(scope="module")
def on_ggml(run):
    return run(backend="ggml", threads=1)


@pytest.fixture(scope="module")
def in_ram(run):
    return run(threads=2)


@pytest.fixture(scope="module")
def on_disk(run):
    return run(ram_share=0.9, threads=2)


@pytest.fixture(scope="module")
def beside_a_gpu(run):
    with rpc_device() as (endpoint, _):
        return run(ram_share=0.9, rpc=endpoint, expert_engine="llama", cache_share=0.5, pcie_frac=0.3, threads=1)


def error_between(reference, logits):
    """Relative, at the position that is worse than three in four: a near tie may route a few tokens otherwise."""
    return np.quantile(np.linalg.norm(logits - reference, axis=1) / np.linalg.norm(reference, axis=1), 0.75)


def tolerance(name):
    return 0.001 if FAMILIES[name].expert_type == "F32" else 0.02


def test_the_kernels_compute_every_route_as_ggml_does(name, on_ggml, in_ram):
    logits, counters, shape = in_ram[name]
    assert error_between(on_ggml[name][0], logits) < tolerance(name)
    assert counters["routes"] == len(TEXT) * USED * sum(bool(layer.expert_bytes) for layer in shape.layers)
    assert bool(counters["lone_products"]) == (name == "mellum-q5_1")


def test_a_ram_budget_changes_no_bit(name, in_ram, on_disk):
    logits, counters, _ = on_disk[name]
    assert np.array_equal(logits, in_ram[name][0])
    assert counters["routes"] == in_ram[name][1]["routes"] > counters["disk_routes"] > 0


def test_the_cpu_and_the_disk_take_their_share_beside_a_gpu(name, on_ggml, in_ram, beside_a_gpu):
    logits, counters, _ = beside_a_gpu[name]
    assert error_between(on_ggml[name][0], logits) < tolerance(name)
    assert in_ram[name][1]["routes"] > counters["routes"] > counters["disk_routes"] > 0
