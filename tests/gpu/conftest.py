import os

import pytest

from strata_cli.bench.shaped_model import Geometry, write_shaped_model
from tests.support.native import build_stand_in
from tests.support.program import ROOT
from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def stand_in(pytestconfig, llama_source):
    return build_stand_in(pytestconfig, llama_source)


@pytest.fixture
def gpu(stand_in, monkeypatch, home, tmp_path_factory):
    """Every process that the test starts has a 12 GB card on the stand-in for CUDA, and remembers nothing of it."""
    monkeypatch.setenv("GGML_BACKEND_PATH", str(stand_in / "ggml-cuda.so"))
    monkeypatch.setenv("STUB_CUDA_COMPUTE", "1")
    monkeypatch.setenv("STUB_CUDA_MORE_PATIENCE", "60")  # a busy machine must not fail a test
    monkeypatch.setenv("STUB_CUDA_REPORTS", str(tmp_path_factory.mktemp("counters")))
    # The copy of Strata that is linked to the stand-in must come before the checkout's own.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(stand_in / "site"), str(ROOT)]))
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    monkeypatch.syspath_prepend(stand_in / "site")


@pytest.fixture
def counting_gpu(gpu, monkeypatch):
    """The same card with no arithmetic, which is quicker. It makes routes up."""
    monkeypatch.setenv("STUB_CUDA_COMPUTE", "0")


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """Small models with the flagship's architecture, by their number of layers."""

    def write(layers):
        path = tmp_path_factory.mktemp("shaped") / f"layers{layers}.gguf"
        write_shaped_model(path, Geometry(layers, experts=64, hidden=256, width=128, heads=6, vocabulary=512))
        return path

    return {layers: write(layers) for layers in (4, 24)}


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """A small hybrid model with an MTP head, whose logits depend on its experts."""
    return write_tiny(tmp_path_factory.mktemp("noise"), "qwen35moe")[0]
