"""What is told of a model before it is packed, against what its pack then has."""

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.packs.catalogue import HEAD_REPOSITORIES, SHORT_NAMES
from strata_cli.packs.header import read_header
from strata_cli.packs.packer import Packer
from strata_cli.planning.advice import Survey
from strata_cli.planning.machine import Machine
from strata_cli.planning.shape import model_shape
from tests.support.mock_hub import MockHub
from tests.support.tiny import write_tiny

MODEL = SHORT_NAMES["qwen3.8"]


@pytest.fixture
def hub(home, monkeypatch):
    mock = MockHub({})
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    yield mock
    mock.close()


@pytest.mark.parametrize("where", ["its repository", "another repository", "a folder", "out of reach"])
def test_a_head_counts_as_a_head_and_not_as_a_projector(hub, tmp_path, where):
    (folder := tmp_path / "model").mkdir()
    _, head = write_tiny(folder, "qwen4exp")
    shards, heads = sorted(folder.glob("qwen4exp*")), {"mtp-Q8_0.gguf": head.read_bytes()}
    (folder / "mmproj-F16.gguf").write_bytes(bytes(1000))
    hub.repository, hub.others = MODEL, {HEAD_REPOSITORIES[MODEL.lower()]: heads}
    hub.files = {f"Q2_0/{path.name}": path.read_bytes() for path in shards} | {"mmproj-F16.gguf": bytes(1000)}
    if where == "its repository":
        hub.files, hub.others = hub.files | heads, {}
    if where == "out of reach":
        hub.forbidden = set(heads)
    source = Packer(None, Reporter()).find(str(folder) if where == "a folder" else f"{MODEL}:Q2_0")
    expected = model_shape(list(map(read_header, shards)), None if hub.forbidden else read_header(head), 1000)
    assert Survey(Machine(2**34, 2, ()), EngineOptions()).shape_of(source) == expected
