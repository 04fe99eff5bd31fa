"""Renaming a pack, and settings that name none."""

import json

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.packs import store as store_module
from strata_cli.packs.names import UnavailableModelError, renamed_to, require_name, resolve_name
from tests.support.checkpoints import write_checkpoint
from tests.support.program import succeeds


def test_a_renamed_pack_keeps_its_files_and_its_source_and_its_old_name_gets_no_answer(shelf, tmp_path):
    old = shelf.pack(folder := write_checkpoint(tmp_path / "tuned")).name
    shelf.store.remember(old)
    pack = shelf.store.rename(old, "Mine", shelf)
    assert pack.name == shelf.store.last_used_name() == resolve_name(str(folder), shelf.store) == "mine"
    assert shelf.run(folder) == pack and shelf.conversions == 1 and all(map(pack.is_untouched, pack.manifest.files))
    for find in (resolve_name, require_name):
        with pytest.raises(UnavailableModelError, match=r"renamed\.\nAsk for mine"):
            find(old, shelf.store)
    assert shelf.store.remove("mine", shelf) == [] and not pack.folder.exists()


def test_a_rename_that_is_cut_short_after_the_move_loses_nothing(shelf, write_gguf, monkeypatch):
    def move_and_stop(folder, place):
        folder.rename(place)
        raise KeyboardInterrupt

    shelf.store.remember(shelf.pack(write_gguf("a.gguf")).name)
    monkeypatch.setattr(store_module, "_move", move_and_stop)
    with pytest.raises(KeyboardInterrupt):
        shelf.store.rename("a", "mine", shelf)
    assert renamed_to("a", shelf.store) == shelf.packer.obtain(None).name == "mine"


@pytest.mark.parametrize(("name", "cause"), [("b", "is taken"), ("notes", "is taken"), ("../up", "can't be a pack's")])
def test_a_rename_replaces_nothing(shelf, write_gguf, home, name, cause):
    packs = [shelf.pack(write_gguf(file)) for file in ("a.gguf", "b.gguf")]
    (home / "packs/notes").mkdir()
    with pytest.raises(StrataError, match=cause):
        shelf.store.rename("a", name, shelf)
    assert shelf.store.readable() == packs


@pytest.mark.parametrize(
    ("heading", "advice"),
    [("Tiny-Q8_0.gguf", '[packs."tiny-q8_0"]'), ("tiny-q8", '[packs."tiny-q8_0"]'), ("granite", "strata models")],
)
def test_a_table_for_no_pack_is_reported(shelf, write_gguf, home, heading, advice):
    home.mkdir()
    (home / "config.toml").write_text(f'[packs."{heading}"]\nspec = 1\n[packs.TINY-Q8_0]\nspec = 2')
    shelf.run(write_gguf("Tiny-Q8_0.gguf"))
    (notice,) = shelf.notices
    assert heading.lower() in notice and advice in notice.partition("applies to no pack.\n")[2]


def test_a_variable_that_seems_meant_for_a_setting_is_reported(shelf, write_gguf, monkeypatch):
    for name in ("STRATA_CTX_SIZE", "STRATA_THREAD", "STRATA_AGAINST_KEY", "STRATA_SPEC"):
        monkeypatch.setenv(name, "1")
    shelf.run(write_gguf("a.gguf"))
    assert [notice.split()[-1] for notice in shelf.notices] == ["STRATA_MAX_CONTEXT?", "STRATA_THREADS?"]


def test_the_command_points_out_the_old_names_table_and_the_list_has_the_new_name(shelf, write_gguf, home):
    shelf.pack(path := write_gguf("a.gguf"))
    (home / "config.toml").write_text("[packs.a]\nspec = 1")
    assert 'Did you mean [packs."mine"]?' in succeeds("models", "rename", "a", "mine").stderr
    (record,) = json.loads(succeeds("models", "--json").stdout)["packs"]
    assert (record["name"], record["bytes"], record["source"]) == ("mine", path.stat().st_size, str(path))
