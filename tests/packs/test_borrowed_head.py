"""The flagship's MTP head comes from another repository than its weights."""

import os

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.packs.catalogue import HEAD_REPOSITORIES, SHORT_NAMES
from strata_cli.packs.verify import verify_pack
from strata_cli.planning.spec import model_spec
from tests.support.tiny import write_tiny

MODEL = SHORT_NAMES["qwen3.8"]
HEADS = HEAD_REPOSITORIES[MODEL.lower()]
HEAD = "mtp-Qwen3.8-Flash-Next-Q8_0.gguf"


@pytest.fixture(scope="module")
def flagship(tmp_path_factory):
    first, head = write_tiny(tmp_path_factory.mktemp("flagship"), "qwen4exp")
    shards = {f"Q2_0/{path.name}": path.read_bytes() for path in sorted(first.parent.glob("qwen4exp*"))}
    return shards, {HEAD: head.read_bytes(), "mtp-BF16.gguf": b"larger", "dflash-Q8_0.gguf": b"another kind"}


@pytest.fixture
def hub(empty_hub, flagship):
    empty_hub.repository, empty_hub.files, empty_hub.others = MODEL, flagship[0], {HEADS: flagship[1]}
    return empty_hub


def test_the_head_comes_with_the_model_and_drafts(shelf, hub, home):
    size = shelf.packer.find("qwen3.8").download_size()
    pack = shelf.pack("qwen3.8")
    spec = model_spec(pack, EngineOptions())
    assert spec.draft == pack.folder / HEAD and spec.shape.draft_layers and not spec.head_problem
    assert size == hub.sent == pack.size and verify_pack(pack, shelf).startswith("ok")
    assert not shelf.notices and not os.listdir(home / "downloads")
    hub.push({"README.md": b"New"})
    hub.others = {}
    assert shelf.pack("qwen3.8") == pack and hub.sent == size, "a head that is out of reach is not taken away"


@pytest.mark.parametrize("trouble", ["no repository", "no head", "forbidden"])
def test_without_the_head_it_says_so_and_packing_again_fetches_only_that(shelf, hub, flagship, trouble):
    hub.others = {"no repository": {}, "no head": {HEADS: {"README.md": b""}}}.get(trouble, hub.others)
    hub.forbidden = {HEAD}
    pack = shelf.pack("qwen3.8")
    assert pack.paths("draft") == [] and f"MTP head can't be had from {HEADS}" in shelf.notices[0]
    hub.others, hub.forbidden, hub.sent = {HEADS: flagship[1]}, set(), 0
    assert shelf.run("qwen3.8") == shelf.run(MODEL) == pack, "running it starts no download"
    again = shelf.pack("qwen3.8")
    assert again.paths("draft")[0].read_bytes() == flagship[1][HEAD] and hub.sent == len(flagship[1][HEAD])
    assert shelf.store.names() == [pack.name] and shelf.store.remove(pack.name, shelf) == []
