"""A home as each earlier release left it opens whole, and can be cleaned."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass

import pytest

from strata_cli.packs.download import RANGE_BYTES
from strata_cli.packs.names import resolve_name
from strata_cli.packs.verify import verify_pack
from strata_cli.planning.profile import read_profile
from tests.support.checkpoints import checkpoint_bytes, write_checkpoint
from tests.support.mock_hub import COMMIT
from tests.support.program import succeeds

DOWNLOAD = f"downloads/maker--Small-GGUF--Q8_0--{COMMIT[:12]}"


@dataclass
class EarlierHome:
    """Writes files byte for byte as that release did."""

    root: object
    is_second_release: bool

    def write(self, name, data):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def pack(self, name, source, weights=None, revision=None):
        """With no `weights`, it refers to the source."""
        if weights is None:
            file = {"role": "model", "path": str(source), "size": source.stat().st_size, "sha256": None}
        else:
            self.write(f"packs/{name}/model.gguf", weights)
            file = {"role": "model", "path": "model.gguf", "size": len(weights)}
            file["sha256"] = hashlib.sha256(weights).hexdigest()
        manifest = {"format": 1, "source": str(source), "revision": revision, "quant": weights and "Q8_0"}
        manifest |= {"architecture": "llama", "files": [file]}
        if self.is_second_release:
            manifest["sampling"] = {"top_k": 20} if revision else {}
        self.write(f"packs/{name}/pack.json", json.dumps(manifest, indent=2).encode() + b"\n")
        self.write(f"packs/{name}/profile.json", b'{"format": 1, "model": "llama", "counts": [[1, 2]]}\n')
        self.write("last-model", f"{name}\n".encode())
        self.write("packs.lock", b"")


@pytest.fixture(params=[False, True], ids=["first release", "second release"])
def earlier(request, home):
    return EarlierHome(home, request.param)


def test_its_packs_open_unchanged_and_can_be_removed(earlier, shelf, empty_hub, write_gguf, home):
    own = write_gguf("mine.gguf")
    earlier.pack("mine", own)
    earlier.pack("small-q8_0", empty_hub.repository, own.read_bytes(), COMMIT)
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    downloaded = shelf.packer.obtain(None)
    assert downloaded == shelf.run(empty_hub.repository) and downloaded.name == "small-q8_0"
    assert downloaded.sampling == ({"top_k": 20} if earlier.is_second_release else {})
    assert verify_pack(downloaded, shelf).startswith("ok")
    assert verify_pack(shelf.run(own), shelf).startswith("not verified")
    assert read_profile(downloaded.folder / "profile.json", "llama", 1, 2) == [[1, 2]]
    assert {path: path.read_bytes() for path in home.rglob("*") if path.is_file()} == before
    assert [shelf.store.remove(name, shelf) for name in shelf.store.names()] == [[], []]
    assert not os.listdir(home / "packs") and own.exists()


def test_its_conversion_is_not_taken_for_the_checkpoint_as_it_is_now(earlier, shelf, tmp_path, write_gguf):
    folder, old = write_checkpoint(tmp_path / "tuned"), write_gguf("old.gguf").read_bytes()
    earlier.pack("tuned-q8_0", folder, old)
    assert shelf.run("tuned-q8_0").paths("model")[0].read_bytes() == old and not shelf.conversions
    assert shelf.run(folder).paths("model")[0].read_bytes() != old
    assert shelf.run("tuned-q8_0-old").paths("model")[0].read_bytes() == old


def test_its_file_answers_to_the_old_name_once_it_has_moved(earlier, shelf, write_gguf, tmp_path):
    path = write_gguf("old/mine.gguf")
    earlier.pack("mine", path)
    os.utime(path, (1e9, 1e9))
    os.utime(earlier.root / "packs/mine/pack.json", (1.1e9, 1.1e9))
    moved = shelf.run(path.rename(tmp_path / "mine.gguf"))
    assert resolve_name("mine", shelf.store) == moved.name == "mine-2"


def test_its_download_resumes(earlier, shelf, empty_hub, write_gguf, home):
    data = write_gguf("a.gguf").read_bytes() + bytes(RANGE_BYTES)
    empty_hub.files = {"a-Q8_0.gguf": data}
    earlier.write(f"{DOWNLOAD}/a-Q8_0.gguf.part", data[:RANGE_BYTES])
    earlier.write(f"{DOWNLOAD}/a-Q8_0.gguf.done", b"0\n")
    pack = shelf.run(empty_hub.repository)
    assert sorted(os.listdir(pack.folder)) == ["a-Q8_0.gguf", "pack.json"] and not os.listdir(home / "downloads")
    assert pack.paths("model")[0].read_bytes() == data and empty_hub.sent == len(data) - RANGE_BYTES


@pytest.mark.slow
def test_what_it_left_unfinished_is_cleaned_and_reported(earlier, shelf, tmp_path, write_gguf, home):
    converted = shelf.pack(write_checkpoint(tmp_path / "tuned"), "F16").paths("model")[0].read_bytes()
    shutil.rmtree(home)
    earlier.write("staging/f16.gguf", converted)
    earlier.write("staging/model.gguf", bytes(5000))
    earlier.write(f"{DOWNLOAD}/a-00001-of-00002.gguf", write_gguf("a.gguf").read_bytes())
    earlier.write(f"{DOWNLOAD}/a-00002-of-00002.gguf.part", bytes(3 * 10**6))
    earlier.write(f"{DOWNLOAD}/a-00002-of-00002.gguf.done", b"")
    for name, data in checkpoint_bytes().items():
        earlier.write(f"downloads/maker--Small--safetensors--{COMMIT[:12]}/{name}", data)
    if earlier.is_second_release:
        earlier.write(f"prefix-cache/{'a' * 32}-{'b' * 12}-100.kv", b"STRATAKV" + bytes(2 * 10**6))
    notes = earlier.write(f"{DOWNLOAD}/notes.txt", b"mine")
    report = succeeds("models", "clean").stdout
    assert [path for path in home.rglob("*") if path.is_file() and path.stat().st_size] == [notes]
    assert f"Deleted 3 MB of unfinished work in {DOWNLOAD.partition('/')[2]}." in report
    assert ("Deleted 2 MB of the prefix cache" in report) == earlier.is_second_release
