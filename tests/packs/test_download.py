"""The real program against a mock of the Hub that serves a real model in three shards."""

import hashlib
import json
import shutil
import signal
import sys

import gguf
import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.progress import Reporter
from strata_cli.packs import hub as hub_module
from strata_cli.packs import packer as packer_module
from strata_cli.packs.download import RANGE_BYTES
from strata_cli.packs.hub import RemoteFile, Repository
from strata_cli.packs.packer import Packer
from strata_cli.packs.reference import HubReference, parse_reference
from strata_cli.packs.variants import choose_variant, list_variants
from tests.support.mock_hub import COMMIT, MockHub
from tests.support.program import eventually, fails, start, strata, succeeds
from tests.support.rpc_device import free_port

SOURCE, NAME = "maker/Small-GGUF:q8_0", "small-q8_0"


@pytest.fixture(scope="module")
def shards(smol, tmp_path_factory):
    reader, path = gguf.GGUFReader(smol), tmp_path_factory.mktemp("shards") / "Small-Q8_0.gguf"
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=len(reader.tensors) // 3 + 1)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {f"Q8_0/{shard.name}": shard.read_bytes() for shard in writer.format_shard_names(path)}


@pytest.fixture
def hub(shards, tiny, home, monkeypatch):
    mock = MockHub({**shards, "Small-UD-IQ2_XS.gguf": tiny.read_bytes(), "README.md": b"Hello"})
    mock.total = sum(map(len, shards.values()))
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HOME", str(home.parent / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE")
    yield mock
    mock.close()


def assert_whole(home, shards):
    for path, data in shards.items():
        assert (home / "packs" / NAME / path.split("/")[1]).read_bytes() == data
    assert not list((home / "downloads").iterdir())


def assert_no_pack(home):
    assert not list(home.glob("packs/*")) and not (home / "staging").exists()


def test_downloads_a_working_pack_and_gives_the_token_to_the_hub_alone(hub, home, shards):
    assert succeeds("pack", SOURCE, env={"HF_TOKEN": "hf_secret"}).stdout == NAME + "\n"
    assert_whole(home, shards)
    assert "Bearer hf_secret" in hub.tokens["hub"] and hub.tokens["cdn"] == {None}
    assert json.loads((home / "packs" / NAME / "pack.json").read_text())["revision"] == COMMIT
    hub.close()  # a pack needs no network
    assert (
        "Paris"
        in succeeds("chat", "maker/small-gguf", "-p", "What is the capital of France?", "--temperature", 0).stdout
    )


@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_resumes_after_a_kill_and_fetches_only_the_rest(hub, home, shards, how):
    if how == "interrupt" and sys.platform == "win32":
        pytest.skip("Windows has no signals between processes")
    hub.stall_after = 2 * RANGE_BYTES
    process = start("pack", SOURCE)
    eventually(lambda: sum(len(path.read_text().split()) for path in home.glob("downloads/*/*.done")) >= 2)
    if how == "kill":
        process.kill()
    else:
        process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=10)[1]
    assert not list(home.glob("packs/*"))
    assert "maker--Small-GGUF" in succeeds("models").stderr
    before, hub.sent, hub.stall_after = hub.sent, 0, None
    succeeds("pack", SOURCE)
    assert_whole(home, shards)
    assert hub.sent <= hub.total - RANGE_BYTES and before + hub.sent <= hub.total + RANGE_BYTES


def test_a_server_that_ignores_ranges_sends_each_file_once(hub, home, shards):
    hub.ignores_range = True
    succeeds("pack", SOURCE)
    assert_whole(home, shards)
    assert hub.sent == hub.total


def test_a_corrupt_byte_is_fetched_again_and_never_gets_the_final_name(hub, home, shards):
    hub.corrupt_sends = 3
    assert "00002-of-00003.gguf arrived damaged twice" in fails("pack", SOURCE)
    assert [path.name for path in home.glob("downloads/*/*.gguf*")] == ["Small-Q8_0-00001-of-00003.gguf"]
    assert_no_pack(home)
    assert "Downloading it again" in succeeds("pack", SOURCE).stderr
    assert_whole(home, shards)


def test_retries_429_and_5xx_and_then_gives_up_clearly(hub, home, shards, monkeypatch):
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", (0, 0, 0))
    hub.statuses = [503] * 4
    with pytest.raises(StrataError, match="HTTP 503"):
        Packer(None, Reporter()).obtain(SOURCE)
    hub.statuses = [429, 500, 502]
    assert Packer(None, Reporter()).obtain(SOURCE).name == NAME
    assert_whole(home, shards)


def test_a_full_disk_is_found_beforehand_or_reported_and_resumed(hub, home, shards, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StrataError, match=r"needs 145 MB .* has 1 MB free"):
        patch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
        Packer(None, Reporter()).obtain(SOURCE)
    assert hub.sent == 0
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of a process's files")
    limit = (RANGE_BYTES + 1000,) * 2
    assert "the download resumes" in fails(
        "pack", SOURCE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert_no_pack(home)
    hub.sent = 0
    succeeds("pack", SOURCE)
    assert_whole(home, shards)
    assert hub.sent == hub.total - RANGE_BYTES


def test_two_packs_at_once_download_once(hub, home, shards):
    processes = [start("pack", SOURCE) for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == [NAME + "\n"] * 2
    assert_whole(home, shards)
    assert hub.sent == hub.total


def test_listing_and_a_dry_run_read_only_headers_and_change_nothing(hub, home):
    listing = succeeds("pack", "maker/Small-GGUF").stdout
    assert "maker/Small-GGUF:UD-IQ2_XS" in listing and "145 MB" in listing
    assert "Recommended: strata pack maker/Small-GGUF:Q8_0" in listing
    preview = succeeds("pack", "maker/Small-GGUF", "--quant", "Q8_0", "--dry-run").stdout
    assert "a download of 145 MB" in preview and "RAM: " in preview
    assert hub.sent < hub.total / 10 and not home.exists()
    assert "Choose one" in fails("chat", "maker/Small-GGUF", "-p", "Hi")


def test_recommends_from_the_catalogue_what_can_be_reached(hub, home):
    hub.repository = "ggml-org/gpt-oss-20b-GGUF"
    listing = succeeds("pack").stdout
    assert "Recommended: strata pack ggml-org/gpt-oss-20b-GGUF:Q8_0" in listing
    assert "no repository unsloth/" in listing and not home.exists()


def test_a_large_download_is_never_started_unasked(hub, monkeypatch):
    monkeypatch.setattr(packer_module, "LARGE_DOWNLOAD_BYTES", 10**6)
    with pytest.raises(StrataError, match=r"run `strata pack maker/Small-GGUF:Q8_0`"):
        Packer(None, Reporter()).obtain(SOURCE)
    assert hub.sent == 0


def test_uses_the_hubs_cache_offline_and_leaves_it_alone(hub, home, shards):
    cache = home.parent / "hf/hub/models--maker--Small-GGUF"
    for path, data in {
        **{f"snapshots/{COMMIT}/{p}": d for p, d in shards.items()},
        "refs/main": COMMIT.encode(),
    }.items():
        (cache / path).parent.mkdir(parents=True, exist_ok=True)
        (cache / path).write_bytes(data)
    succeeds("pack", SOURCE, env={"HF_HUB_OFFLINE": "1"})
    assert hub.tokens["hub"] == set()
    succeeds("models", "remove", NAME)
    cached = sorted(cache.rglob("*.gguf"))
    assert len(cached) == 3
    cached[0].unlink()
    succeeds("pack", SOURCE)
    assert_whole(home, shards)
    assert hub.sent == len(next(iter(shards.values())))


def test_no_remote_name_escapes_the_pack(hub, home, tiny):
    hub.files = dict.fromkeys(
        ["../../escape-Q4_0.gguf", "/absolute-Q5_0.gguf", "..\\back-Q6_K.gguf", "C:x-Q2_K.gguf"], tiny.read_bytes()
    )
    assert "no GGUF files" in fails("pack", "maker/Small-GGUF")
    assert not list(home.parent.rglob("*.gguf"))


def test_explains_gated_unknown_unreachable_and_offline(hub):
    assert "Choose one of: UD-IQ2_XS, Q8_0" in fails("pack", "maker/Small-GGUF:Q9")
    hub.gated = True
    assert "is gated" in fails("pack", SOURCE)
    assert "no repository maker/absent" in fails("chat", "maker/absent", "-p", "Hi")
    assert "Check the network" in fails("pack", SOURCE, env={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert "offline mode is on" in fails("pack", SOURCE, env={"HF_HUB_OFFLINE": "1"})


def test_verify_finds_a_changed_byte(hub, home):
    succeeds("pack", SOURCE)
    assert "SHA-256" in succeeds("models", "verify").stdout
    with next(home.glob("packs/*/*00003-of*")).open("r+b") as file:
        file.seek(-5, 2)
        file.write(hashlib.md5().digest()[:5])
    result = strata("models", "verify", NAME)
    assert result.returncode == 1 and "00003-of-00003.gguf is damaged" in result.stderr


def test_finds_variants_and_their_companions_under_any_publishers_names():
    paths = [
        "Q2_0/Big-GSQ-RCO-Q2_0-00001-of-00002.gguf", "Q2_0/Big-GSQ-RCO-Q2_0-00002-of-00002.gguf",
        "Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf", "big.mxfp4.gguf", "Big-IQ3_S-00001-of-00002.gguf", "imatrix.gguf",
        "mmproj-F32.gguf", "mmproj-Big-BF16.gguf", "mtp-Big-Q8_0.gguf", "mtp-Big-BF16.gguf",
    ]  # fmt: skip
    variants = list_variants(Repository("a/b", COMMIT, tuple(RemoteFile(path, 1, None) for path in paths)))
    assert {variant.quant: len(variant.shards) for variant in variants} == {"Q2_0": 2, "UD-Q4_K_XL": 1, "MXFP4": 1}
    assert {(v.projector.path, v.draft.path) for v in variants} == {("mmproj-Big-BF16.gguf", "mtp-Big-Q8_0.gguf")}
    assert choose_variant("a/b", variants, "q4_k_xl", None).quant == "UD-Q4_K_XL"
    assert (
        choose_variant("a/b", variants, None, "Q2_0").quant
        == choose_variant("a/b", variants, None, paths[1]).quant
        == "Q2_0"
    )
    assert choose_variant("a/b", variants, None, None) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/repo:q4_k_m", HubReference("org/repo", "q4_k_m")),
        ("hf.co/org/repo:Q8_0", HubReference("org/repo", "Q8_0")),
        ("https://huggingface.co/org/repo/", HubReference("org/repo")),
        (
            "https://huggingface.co/org/repo/resolve/main/Q2/a%20b.gguf?download=true",
            HubReference("org/repo", None, "main", "Q2/a b.gguf"),
        ),
    ],
)
def test_reads_references(text, expected):
    assert parse_reference(text, []) == expected


@pytest.mark.slow
def test_downloads_from_the_real_hub(home, tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Downloading model.safetensors" in succeeds("pack", source, env={"HF_HUB_CACHE": str(tmp_path)}).stderr
    assert "SHA-256" in succeeds("models", "verify").stdout
