"""A pack is of the source that was asked for, as it is now."""

import json
import os

import pytest
from huggingface_hub import constants

from strata_cli.base.errors import StrataError
from strata_cli.packs import packer as packer_module
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.names import UnavailableModelError, resolve_name
from strata_cli.packs.verify import verify_pack
from tests.support.checkpoints import checkpoint_bytes, write_checkpoint
from tests.support.mock_hub import COMMIT


def weights(pack):
    return pack.paths("model")[0].read_bytes()


@pytest.mark.parametrize("how", ["run", "pack", "pack by name", "pack with --name"])
def test_a_checkpoint_trained_further_takes_the_name_and_the_earlier_weights_are_kept(shelf, tmp_path, how):
    before = weights(shelf.pack(folder := write_checkpoint(tmp_path / "tuned"), name="mine"))
    status = (folder / "model.safetensors").stat()
    write_checkpoint(folder, seed=1)
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` may leave it
    with pytest.raises(UnavailableModelError, match="has changed"):
        resolve_name(str(folder), shelf.store)
    assert weights(shelf.run("mine")) == before and "has changed" in shelf.notices[-1]
    again = {
        "run": lambda: shelf.run(folder),
        "pack": lambda: shelf.pack(folder),
        "pack by name": lambda: shelf.pack("mine"),
        "pack with --name": lambda: shelf.pack(folder, name="mine"),
    }[how]
    after = weights(shelf.pack(write_checkpoint(tmp_path / "other/tuned", seed=1)))
    assert again().name == "mine" and weights(again()) == after != before
    assert shelf.conversions == 3 and resolve_name(str(folder), shelf.store) == "mine"
    assert weights(shelf.run("mine-old")) == before
    assert [shelf.store.require(name).manifest.earlier_name for name in ("mine", "mine-old")] == ["", "mine"]
    assert shelf.store.remove("mine-old", shelf) == []


def test_a_checkpoint_saved_again_unchanged_leaves_one_pack(shelf, tmp_path):
    shelf.pack(folder := write_checkpoint(tmp_path / "tuned"))
    shelf.run(write_checkpoint(folder))
    (folder / "training.log").write_text("step 100")
    shelf.run(folder)
    assert shelf.store.names() == ["tuned-q8_0"] and shelf.conversions == 2


def test_a_new_chat_template_counts_as_a_change(shelf, tmp_path):
    shelf.pack(folder := write_checkpoint(tmp_path / "tuned"))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert shelf.run(folder).shards().header.metadata["tokenizer.chat_template"] == "{{ messages }}"


def test_each_quantization_is_a_pack_of_its_own(shelf, tmp_path):
    folder = write_checkpoint(tmp_path / "tuned")
    assert shelf.pack(folder, "q4_0").name == shelf.run(folder).name == "tuned-q4_0"
    assert shelf.pack(folder).name == "tuned-q8_0" and shelf.pack("tuned-q8_0", "F16").name == "tuned-f16"
    with pytest.raises(StrataError, match="is taken"):
        shelf.pack(folder, "Q6_K", name="tuned-f16")


def test_a_changed_gguf_fails_verification_until_it_is_packed_again(shelf, write_gguf):
    pack = shelf.pack(path := write_gguf("mine.gguf"))
    assert verify_pack(pack, shelf).startswith("not verified")
    status = path.stat()
    write_gguf("mine.gguf", 1, "gemma")
    if os.name == "posix":  # elsewhere there is no other time to tell by
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(StrataError, match="has changed"):
        verify_pack(pack, shelf)
    again = shelf.run(path)
    assert shelf.store.names() == ["mine"] and again.manifest.architecture == "gemma"
    assert verify_pack(again, shelf).startswith("not verified")


def test_a_folders_pack_follows_its_projector_and_its_settings_and_the_files_pack_does_not(shelf, write_gguf):
    folder = write_gguf("seer/seer.gguf").parent
    assert shelf.pack(folder).paths("projector") == []
    projector = write_gguf("seer/mmproj-a.gguf", architecture="clip")
    assert shelf.run(folder).paths("projector") == [projector]
    projector = projector.rename(folder / "mmproj-b.gguf")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 3, "eos_token_id": 7}))
    pack = shelf.pack("seer")
    assert (pack.paths("projector"), pack.sampling, pack.manifest.end_tokens) == ([projector], {"top_k": 3}, (7,))
    assert shelf.store.names() == ["seer"] and shelf.run(folder / "seer.gguf").paths("projector") == []
    assert shelf.run(folder).name == "seer"


def test_another_source_with_the_same_name_is_never_taken_for_the_pack(shelf, write_gguf, monkeypatch, tmp_path):
    first, second = write_gguf("one/tiny/tiny.gguf", 1), write_gguf("two/tiny/tiny.gguf", 2)
    assert [weights(shelf.run(path.parent)) for path in (first, second)] == [first.read_bytes(), second.read_bytes()]
    monkeypatch.chdir(tmp_path / "two")
    with pytest.raises(StrataError, match="both a pack"):
        shelf.run("tiny")
    assert (shelf.run("tiny:latest").name, shelf.run("./tiny").name) == ("tiny", "tiny-2")
    monkeypatch.chdir(tmp_path / "one")
    assert shelf.run("tiny").name == "tiny"


@pytest.fixture
def published(empty_hub, write_gguf):
    empty_hub.files["small-Q8_0.gguf"] = write_gguf("first.gguf").read_bytes()
    return empty_hub


@pytest.mark.parametrize("how", ["run", "pack"])
def test_a_new_revision_is_fetched_and_one_that_changes_only_other_files_is_not(shelf, published, write_gguf, how):
    obtain, first = getattr(shelf, how), weights(shelf.run(published.repository))
    published.push({"README.md": b"New", "small-Q4_0.gguf": b"GGUF"})
    sent = published.sent
    assert weights(obtain(published.repository)) == first and published.sent == sent
    published.push({"small-Q8_0.gguf": (second := write_gguf("second.gguf", 1).read_bytes())})
    assert weights(obtain(published.repository)) == weights(shelf.run("small-q8_0")) == second
    assert weights(shelf.run("small-q8_0-old")) == first
    assert weights(shelf.run(f"hf.co/{published.repository}/resolve/{COMMIT}/small-Q8_0.gguf")) == first


def test_a_new_projector_is_all_that_is_fetched(shelf, published):
    first = weights(shelf.run(published.repository))
    published.push({"mmproj-F16.gguf": b"a projector"})
    published.sent = 0
    pack = shelf.run(published.repository)
    assert (weights(pack), pack.paths("projector")[0].read_bytes()) == (first, b"a projector")
    assert published.sent == len(b"a projector") and verify_pack(pack, shelf).startswith("ok")


def test_a_large_new_revision_is_refused_and_not_passed_over(shelf, published, write_gguf, monkeypatch):
    shelf.run(published.repository)
    published.push({"small-Q8_0.gguf": write_gguf("second.gguf", 1).read_bytes()})
    monkeypatch.setattr(packer_module, "LARGE_DOWNLOAD_BYTES", 1)
    with pytest.raises(StrataError, match=r"new revision(.|\n)*name small-q8_0"):
        shelf.run(published.repository)


def test_a_short_name_runs_the_pack_and_pack_brings_it_up_to_date(shelf, published, write_gguf):
    published.repository = SHORT_NAMES["gpt-oss"]
    first = weights(shelf.run("gpt-oss"))
    published.push({"small-Q8_0.gguf": (second := write_gguf("second.gguf", 1).read_bytes())})
    assert [weights(obtain("gpt-oss")) for obtain in (shelf.run, shelf.pack, shelf.run)] == [first, second, second]


def test_with_no_hub_the_pack_is_used_and_said_to_be_unchecked(shelf, published):
    name = shelf.run(published.repository).name
    published.close()
    assert shelf.run(published.repository).name == name and "without checking" in shelf.notices[-1]


def test_an_older_commit_in_the_hubs_cache_does_not_replace_a_pack(shelf, published, write_gguf, home, monkeypatch):
    cache = home.parent / "cache" / f"models--{published.repository.replace('/', '--')}"
    write_gguf(cache / f"snapshots/{COMMIT}/small-Q8_0.gguf")
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(COMMIT)
    published.push({"small-Q8_0.gguf": (second := write_gguf("second.gguf", 1).read_bytes())})
    shelf.pack(published.repository, name="mine")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights(shelf.pack(published.repository, name="mine")) == second


def test_a_plain_quantization_is_not_answered_by_its_dynamic_namesake(shelf, empty_hub, write_gguf):
    empty_hub.files = {f"a-{q}.gguf": write_gguf("a.gguf", n).read_bytes() for n, q in enumerate(["UD-Q4_0", "Q4_0"])}
    for quant in ("UD-Q4_0", "Q4_0"):
        assert weights(shelf.run(f"{empty_hub.repository}:{quant}")) == empty_hub.files[f"a-{quant}.gguf"]


def test_a_checkpoint_on_the_hub_is_converted_again_only_if_its_files_changed(shelf, empty_hub, home):
    empty_hub.files = checkpoint_bytes()
    first = weights(shelf.run(empty_hub.repository))
    empty_hub.push({"README.md": b"New"})
    assert weights(shelf.run(empty_hub.repository)) == first and shelf.conversions == 1
    empty_hub.push(checkpoint_bytes(seed=1))
    assert weights(shelf.run(empty_hub.repository)) != first and not list((home / "downloads").iterdir())


def test_a_checkpoint_whose_weights_were_deleted_is_not_said_to_have_changed(shelf, tmp_path):
    name = shelf.pack(folder := write_checkpoint(tmp_path / "tuned")).name
    (folder / "model.safetensors").unlink()
    assert shelf.run(name).name == resolve_name(str(folder), shelf.store) == name and not shelf.notices
