"""What packing assumes of the Hub and its cache, on a mock with a tiny model."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest
from huggingface_hub import constants

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.commands.prefetch import prefetch
from strata_cli.packs import download, hub, packer
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.convert.converter import _add_sampling
from strata_cli.packs.generation_config import parse_generation_config
from strata_cli.packs.packer import Packer
from strata_cli.planning.advice import Suggestion, Survey, best_suggestion
from tests.support.mock_hub import COMMIT, MockHub
from tests.support.program import fails, succeeds
from tests.support.rpc_device import free_port

REPOSITORY = SHORT_NAMES["gpt-oss"]


class Notices(Reporter):
    text = ""

    def notice(self, text):
        self.text += text


@pytest.fixture
def mock(tiny, home, monkeypatch):
    mock = MockHub({"small-Q8_0.gguf": tiny.read_bytes()}, REPOSITORY)
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(home.parent / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home.parent / "cache"))
    monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(download, "RANGE_BYTES", tiny.stat().st_size // 20)
    yield mock
    mock.close()


def obtain(text=REPOSITORY, reporter=None):
    return Packer(None, reporter or Reporter()).obtain(text)


def test_a_file_is_resolved_once_however_many_ranges_it_has(mock, tiny, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert obtain().paths("model")[0].read_bytes() == tiny.read_bytes()
    assert mock.resolved == 1 and mock.tokens["cdn"] == {None}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_download_resumes_from_the_journal_of_any_system(mock, tiny, tmp_path, line_end):
    repository, data = hub.open_repository(REPOSITORY, None, Reporter()), tiny.read_bytes()
    folder = download.download_folder(tmp_path, repository, "Q8_0")
    folder.claim(["small-Q8_0.gguf.part", "small-Q8_0.gguf.done"])
    (folder.path / "small-Q8_0.gguf.part").write_bytes(data[: download.RANGE_BYTES])
    (folder.path / "small-Q8_0.gguf.done").write_bytes(b"0" + line_end)
    download.Download(repository, repository.files, folder).run(Reporter())
    assert (folder.path / "small-Q8_0.gguf").read_bytes() == data and mock.sent == len(data) - download.RANGE_BYTES


def test_an_expired_address_is_resolved_again(mock, tiny):
    source = Packer(None, Reporter()).find(REPOSITORY)
    source.headers()
    mock.valid_from = before = mock.resolved + 1
    assert Packer(None, Reporter()).build(source).paths("model")[0].read_bytes() == tiny.read_bytes()
    assert mock.resolved == before


@pytest.mark.parametrize(
    ("status", "cause"), [(402, "payment"), (403, "forbidden"), (451, "refused"), (404, "spelling")]
)
def test_a_refusal_is_called_what_it_is(mock, status, cause):
    mock.refusal = status
    with pytest.raises(StrataError, match=cause) as error:
        obtain()
    assert ("spelling" in str(error.value)) == (status == 404)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("ALL_PROXY", "socks://me:secret@127.0.0.1:{port}/", "socks5://"), ("SSL_CERT_FILE", "{gone}", "SSL_CERT_FILE")],
)
def test_a_proxy_or_a_certificate_that_cannot_be_used_is_named(mock, tmp_path, variable, value, cause):
    value = value.format(port=mock.url.rpartition(":")[2], gone=tmp_path / "gone.pem")
    error = fails("pack", REPOSITORY, env={variable: value, variable.lower(): value})
    assert cause in error and "secret" not in error


def test_a_429_is_waited_out_for_as_long_as_its_ratelimit_header_says(mock, monkeypatch):
    waits, notices, mock.rate_limited = [], Notices(), 1
    monkeypatch.setattr(download._Transfer, "_pause", lambda _, seconds: waits.append(seconds))
    assert obtain(reporter=notices).manifest.quant == "Q8_0"
    assert waits == [272] and "Waiting 272 seconds" in notices.text and "HF_TOKEN" in notices.text


@pytest.fixture
def cache(mock, home, monkeypatch):
    """Fills the Hub's cache, and takes the Hub away. With `absent`, the cache has kept the listing too."""
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    folder = home.parent / "cache" / f"models--{REPOSITORY.replace('/', '--')}"

    def fill(files, absent=None):
        stored = {f"snapshots/{COMMIT}/{path}": data for path, data in files.items()} | {"refs/main": COMMIT.encode()}
        if absent:
            entries = {path: {"size": 1, "blob_id": "0" * 40} for path in (*files, *absent)}
            stored[f"trees/{COMMIT}.json"] = json.dumps({"format_version": 1, "files": entries}).encode()
        for path, data in stored.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)

    return fill


SETTINGS = dict.fromkeys(["config.json", "tokenizer.json", "tokenizer_config.json"], b"{}")


@pytest.mark.parametrize(
    ("files", "absent", "quant", "lack"),
    [
        ({"a-Q8_0.gguf": b"x"}, None, ":Q4_0", "Q4_0"),
        ({"a-Q8_0-00001-of-00002.gguf": b"x"}, None, "", "a-Q8_0-00002-of-00002.gguf"),
        (SETTINGS, None, "", "the weights"),
        ({"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"x"}, None, "", "tokenizer_config"),
        (SETTINGS | {"model-00001-of-00002.safetensors": b"x"}, None, "", "model-00002-of-00002"),
        (SETTINGS | {"model.safetensors": b"x"}, ["chat_template.jinja", "README.md"], "", "chat_template.jinja.\n"),
    ],
)
def test_offline_a_part_of_a_repository_is_not_taken_for_the_whole(cache, files, absent, quant, lack):
    cache(files, absent)
    with pytest.raises(StrataError, match=f"cache has only part of it, and lacks .*{lack}(.|\n)*Check the network"):
        obtain(REPOSITORY + quant)


@pytest.mark.parametrize(("absent", "told"), [(None, "may lack"), (["b-Q4_0.gguf", "mmproj.gguf"], "lacks the proj")])
def test_offline_a_size_that_is_all_there_is_packed_with_word_of_what_is_not(cache, tiny, absent, told):
    cache({"a-Q8_0.gguf": tiny.read_bytes()}, absent)
    assert obtain(reporter=(notices := Notices())).manifest.quant == "Q8_0" and told in notices.text


HEADS = ["eagle3-small-Q4_0.gguf", "dflash-small-F16.gguf", "DSpark-small-Q5_0.gguf", "MTP/small-Q8_0.gguf"]


def test_draft_heads_are_not_sizes_and_one_in_a_folder_is_found(mock):
    mock.files |= dict.fromkeys(HEADS, b"a head")
    pack = obtain()
    assert [(file.role, file.path) for file in pack.manifest.files] == [
        ("model", "small-Q8_0.gguf"),
        ("draft", "mtp-small-Q8_0.gguf"),
    ]
    assert pack.paths("draft")[0].read_bytes() == b"a head"


def test_a_local_folder_gives_its_head_and_its_sampling(home, tiny, tmp_path):
    (folder := tmp_path / "small").joinpath("MTP").mkdir(parents=True)
    for name in ["small-MTP-Q8_0.gguf", *HEADS]:
        shutil.copy(tiny, folder / name)
    (folder / "generation_config.json").write_text('{"top_k": 20, "eos_token_id": [1]}', encoding="utf-16")
    obtain(str(folder))
    pack = obtain("small-mtp-q8_0")
    assert (pack.paths("draft"), pack.sampling) == ([folder / "MTP/small-Q8_0.gguf"], {"top_k": 20})
    assert type(pack.sampling["top_k"]) is int


def test_the_publishers_sampling_comes_with_a_download(mock):
    mock.files["generation_config.json"] = b'{"temperature": 0.6, "repetition_penalty": 1.05, "top_p": null}'
    assert obtain().sampling == {"temperature": 0.6, "repeat_penalty": 1.05}


def test_a_conversion_writes_sampling_under_llama_cpps_keys():
    writer = gguf.GGUFWriter(None, "llama")
    text = b'{"do_sample": false, "temperature": 1, "top_k": -1, "top_p": 0.5, "min_p": 0, "repetition_penalty": 2}'
    _add_sampling(writer, parse_generation_config(text, Reporter()).sampling)
    written = {key.removeprefix("general.sampling."): v.value for key, v in writer.kv_data[0].items() if "sam" in key}
    assert written == {"temp": 0, "top_k": 0, "top_p": 0.5, "min_p": 0, "penalty_repeat": 2}


@pytest.mark.parametrize(
    "text", [b"", b"[]", b"\xff", b'{"top_p": 7}', b'{"top_k": "many"}', b'{"top_k": NaN}', b"[" * 10**5]
)
def test_a_bad_generation_config_is_reported_and_left_out(text):
    assert parse_generation_config(text, notices := Notices()).sampling == {} and "is not used" in notices.text


class Judge(Survey):
    """Sizes run well up to `machine` bytes."""

    def suggestion(self, source):
        return Suggestion(f"a/b:{source.quant}", "", "", runs=True, runs_well=source.size <= self.machine)


@pytest.mark.parametrize(("room", "expected"), [(-1, "Q2_0"), (0, "Q2_0"), (1, "Q4_0"), (2, "Q6_K"), (9, "Q8_0")])
@pytest.mark.slow
def test_a_short_name_is_the_largest_quantization_that_runs_well(mock, tiny, room, expected):
    data = tiny.read_bytes()
    mock.files = {f"a-{q}.gguf": data + bytes(n) for n, q in enumerate(["Q2_0", "Q4_0", "Q6_K", "Q8_0", "BF16"])}
    judge = Judge(len(data) + room, EngineOptions())
    find = Packer(None, Reporter(), judge.best_size).find
    assert find("GPT-OSS").quant == expected and find("gpt-oss:bf16").quant == "BF16"
    with pytest.raises(packer.ChoiceNeededError) as choice:
        find(REPOSITORY)
    assert best_suggestion(judge.suggestions(choice.value.sources)).reference == f"a/b:{expected}"
    find("gpt-oss:Q4_0").download(Reporter())
    assert Packer(None, Reporter(), replace(judge, machine=0).best_size).find("gpt-oss").quant == "Q4_0", "resumed"


@pytest.mark.slow
def test_a_short_name_is_packed_once_and_then_needs_no_network(mock, tiny):
    mock.files["small-Q4_0.gguf"] = tiny.read_bytes()
    mock.files["small-Q8_0.gguf"] += bytes(32)
    first = succeeds("pack", "gpt-oss")
    assert first.stdout == "gpt-oss-20b-q8_0\n" and "Chose Q8_0" in first.stderr
    mock.close()
    assert succeeds("pack", "gpt-oss").stdout == first.stdout


@pytest.mark.parametrize(
    ("arguments", "is_large", "fetches"),
    [
        (["chat", "-p", "Hi", "--threads", "2", REPOSITORY], False, True),
        (["serve", REPOSITORY], True, False),
        (["pack", f"{REPOSITORY}:Q8_0"], True, True),
        (["pack", f"{REPOSITORY}:Q8_0", "--dry-run"], False, False),
        (["doctor", REPOSITORY], False, False),
    ],
)
def test_the_set_up_fetches_ahead_only_what_the_command_would(mock, tiny, monkeypatch, arguments, is_large, fetches):
    monkeypatch.setattr("strata_cli.commands.prefetch.LARGE_DOWNLOAD_BYTES", 1 if is_large else 10**9)
    prefetch(arguments)
    assert mock.sent == tiny.stat().st_size * fetches
    obtain()
    assert mock.sent == tiny.stat().st_size


@pytest.mark.slow
def test_fetching_ahead_needs_no_llama_cpp(mock, tiny):
    code = "import sys; sys.modules['llama_cpp'] = None; from strata_cli.commands.prefetch import prefetch"
    subprocess.run([sys.executable, "-c", f"{code}; prefetch(sys.argv[1:])", "chat", REPOSITORY], check=True)
    assert mock.sent == tiny.stat().st_size
