"""A name means the same pack to every command and request, and never another in its place."""

import shutil

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.names import (
    UnavailableModelError,
    former_names,
    require_answering_name,
    require_name,
    resolve_name,
)
from tests.support.program import fails, succeeds

REPOSITORY = SHORT_NAMES["gpt-oss"]
NAME = "gpt-oss-20b-q8_0"


@pytest.fixture
def published(empty_hub, write_gguf):
    empty_hub.repository = REPOSITORY
    empty_hub.files = {f"a-{q}.gguf": write_gguf("a.gguf", n).read_bytes() for n, q in enumerate(["Q8_0", "Q4_0"])}
    return empty_hub


@pytest.mark.parametrize(
    "text",
    [
        *(NAME, NAME.upper(), f" {NAME}:latest", "gpt-oss", "GPT-OSS:q8_0", "gpt-oss:latest"),
        *(REPOSITORY, REPOSITORY.lower(), f"hf.co/{REPOSITORY}:Q8_0", f"https://huggingface.co/{REPOSITORY}"),
    ],
)
def test_every_spelling_finds_the_pack(shelf, published, text):
    shelf.pack("gpt-oss:Q8_0")
    found = {find(text, shelf.store) for find in (resolve_name, require_name, require_answering_name)}
    assert found == {shelf.run(text).name} == {NAME}


@pytest.mark.parametrize("text", ["claude-sonnet-4-5", "openai/gpt-4o", "", "/", "\0", "https://[", "x" * 10**5])
def test_a_name_that_means_nothing_here_is_left_to_the_caller(shelf, published, text):
    shelf.pack("gpt-oss:Q8_0")
    assert resolve_name(text, shelf.store) is None


def test_a_model_that_has_no_pack_is_refused(shelf, published, write_gguf, home):
    shelf.pack("gpt-oss:Q8_0")
    shelf.store.remove(shelf.pack(path := write_gguf("gone.gguf")).name, shelf)
    shutil.rmtree(shelf.pack(write_gguf("deleted-by-hand.gguf")).folder)
    for text in ("gpt-oss:Q4_0", "granite", "gone", "GONE:latest", str(path), "deleted-by-hand"):
        with pytest.raises(UnavailableModelError):
            resolve_name(text, shelf.store)
    assert "gone" not in (home / "pack-history.json").read_text()


def test_of_several_the_last_used_runs_and_none_is_removed(shelf, published):
    names = [shelf.pack(f"gpt-oss:{quant}").name for quant in ("Q8_0", "Q4_0")]
    with pytest.raises(UnavailableModelError, match="could be any"):
        shelf.run("gpt-oss")
    for name in names:
        shelf.store.remember(name)
        assert resolve_name("gpt-oss", shelf.store) == shelf.run("gpt-oss").name == name
    with pytest.raises(UnavailableModelError, match="could be any"):
        require_name("gpt-oss", shelf.store)


def test_a_moved_file_keeps_its_old_name_and_a_namesake_does_not_get_it(shelf, write_gguf, tmp_path):
    shelf.pack(path := write_gguf("old/tiny.gguf", 1))
    path.parent.rename(tmp_path / "new")
    shelf.pack(write_gguf("other/tiny.gguf", 2))
    assert resolve_name("tiny", shelf.store) == "tiny" and not former_names(shelf.store)
    moved = shelf.run(tmp_path / "new/tiny.gguf").name
    assert resolve_name("tiny", shelf.store) == shelf.run("tiny").name == shelf.pack("tiny").name == moved
    assert former_names(shelf.store) == {"tiny"} and require_name("tiny", shelf.store) == "tiny"


@pytest.mark.parametrize(
    ("architecture", "settings", "tensor", "role"),
    [
        ("nomic-bert", {}, "token_embd.weight", "embedding"),
        ("qwen3", {"qwen3.pooling_type": 3}, "token_embd.weight", "embedding"),
        ("llama", {"llama.attention.causal": False}, "token_embd.weight", "embedding"),
        ("qwen3", {"qwen3.pooling_type": 4}, "token_embd.weight", "reranking"),
        ("bert", {}, "cls.output.weight", "reranking"),
    ],
)
def test_a_model_that_cannot_chat_is_packed_with_its_role(shelf, write_gguf, architecture, settings, tensor, role):
    pack = shelf.pack(write_gguf("mini.gguf", architecture=architecture, tensor=tensor, settings=settings))
    assert pack.manifest.role == role and pack.shards(role).tensors
    with pytest.raises(StrataError, match=f"{role} model, and a chat model is needed"):
        pack.shards()


@pytest.mark.parametrize(("kind", "words"), [("adapter", "LoRA adapter"), ("imatrix", "importance matrix")])
def test_a_file_that_is_no_model_is_refused_alone_and_passed_over_in_a_folder(shelf, write_gguf, kind, words):
    path = write_gguf("folder/extra.gguf", settings={"general.type": kind})
    with pytest.raises(StrataError, match=words):
        shelf.pack(path)
    model = write_gguf("folder/model.gguf")
    assert shelf.pack(path.parent).paths("model") == [model]


@pytest.mark.slow
def test_the_commands_take_a_short_name_and_a_relative_path(shelf, published, tiny, write_gguf, tmp_path):
    published.files = {"a-Q8_0.gguf": tiny.read_bytes()}
    shelf.pack("gpt-oss")
    assert succeeds("models", "show", "gpt-oss").stdout.split()[:2] == ["Name:", NAME]
    assert succeeds("models", "verify", REPOSITORY).stdout.startswith(f"{NAME}: ok")
    assert succeeds("models", "remove", "gpt-oss").stdout == f"Removed {NAME}.\n"
    assert "has been removed" in fails("models", "show", "gpt-oss")
    shelf.pack(write_gguf("mine.gguf"), name="other")
    assert succeeds("models", "remove", "mine.gguf", cwd=tmp_path).stdout == "Removed other.\n"
