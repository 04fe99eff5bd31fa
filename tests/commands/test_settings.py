import dataclasses
import json
import re

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions, option_fields
from strata_cli.base.sampling import Sampling, default_sampling
from strata_cli.base.settings import chosen, for_pack, resolve
from tests.support.program import ROOT


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for field in option_fields(EngineOptions):
        monkeypatch.delenv(f"STRATA_{field.name.upper()}", raising=False)


def configure(home, text, encoding="utf-8"):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_bytes(text.encode(encoding))


def test_a_flag_beats_a_variable_which_beats_the_file(home, monkeypatch):
    configure(home, "threads = 1\nspec = 1\nprefill = 1")
    monkeypatch.setenv("STRATA_THREADS", "2")
    monkeypatch.setenv("STRATA_SPEC", "2")
    assert resolve(EngineOptions, {"threads": "3", "spec": None}) == EngineOptions(threads=3, spec=2, prefill=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_works_as_people_save_it(home, encoding):
    lines = [
        "Format = '1'",
        "Max-Context = '4096'",
        'kv = "INT8"',
        "expert_cache = 500",
        "tensor-split = [3, 1]",
        "api_key = 123",
        "mtp = 'a.gguf'",
    ]
    configure(home, "\r\n".join(lines), encoding)
    expected = EngineOptions(max_context=4096, kv="int8", expert_cache="500", tensor_split="3,1", mtp=home / "a.gguf")
    assert (resolve(EngineOptions, {}), resolve(ServerOptions, {})) == (expected, ServerOptions(api_key="123"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_contxt = 1", "Did you mean max_context"),
        ("ctx_size = 1", "Did you mean max_context"),
        ("--N-CTX = 1", "Did you mean max_context"),
        ("[packs.a]\nnum_ctx = 1", "Did you mean max_context"),
        ("keep_alive = '5m'", "Did you mean idle_unload"),
        ("n_gpu_layers = 99", "places the layers and the experts itself"),
        ("max_tokens = 99", "in each request"),
        ("top_a = 0.1", "strata serve --help"),
        ("seed = 1", "strata serve --help"),
        ("kv = int8", "line 1.*\n.*straight quotes"),
        ("kv = 'q3'", "kv in .*config.toml can't be 'q3'"),
        ("threads\u00a0= 1", "no-break spaces"),
        ("threads = true", "true and false"),
        ("max-context = 1\nmax_context = 2", "twice"),
        ("[engine]\nthreads = 1", "top level"),
        ("format = 2", "Update Strata"),
        ("rpc = 'host'", "HOST:PORT"),
        ("chat_template = ''", "name a file"),
        ("stall_timeout = 'soon'", "90s, 10m or 2h"),
        ("temperature = nan", "temperature in"),
        ("packs = 3", "for no pack"),
        ("[packs]\nthreads = 1", "for no pack"),
        ("[packs.a]\nport = 1", "whole server"),
        ("[packs.a]\ntemprature = 1", "Did you mean temperature"),
        ("[packs.a]\ntop_p = 2", 'top_p in .packs."a". of .*config.toml can\'t be 2'),
        ("[packs.a]\nspec = 1\n[packs.A]\nspec = 2", "two tables"),
    ],
)
def test_a_mistake_is_named(home, text, words):
    configure(home, text)
    with pytest.raises(StrataError, match=words):
        resolve(EngineOptions, {})


def test_a_packs_table_beats_the_top_level_and_yields_to_flags_and_variables(home, monkeypatch):
    table = "threads = 2\nkv = 'int8'\nspec = 2\nprefill = 2\nmmproj = 'p.gguf'"
    configure(home, f"threads = 1\nspec = 1\ntop_k = 1\n[packs.Big-3.1]\n{table}\n[packs.'big-3']\ntop_k = 3")
    monkeypatch.setenv("STRATA_SPEC", "1")
    options = dataclasses.replace(resolve(EngineOptions, {"kv": "f16"}), prefill=9)
    expected = EngineOptions(threads=2, spec=1, top_k=1, prefill=9, mmproj=home / "p.gguf")
    assert for_pack(options, "big-3.1") == for_pack(for_pack(options, "big-3.1"), "big-3.1") == expected
    assert for_pack(options, "big-3") == EngineOptions(threads=1, spec=1, top_k=3, prefill=9)
    assert for_pack(options, "other") == options
    assert chosen(options) == {"kv": "f16", "spec": 1, "prefill": 9}


def test_every_setting_of_the_first_release_is_still_read(home):
    engine = {"max_context": 4096, "threads": 2, "backend": "ggml", "kv": "q4", "prefill": 64, "parallel": 2}
    engine |= {"prefix_cache_mib": 9, "rope_scale": 2.0, "spec": 3, "spec_min_p": 0.5, "expert_cache": "off"}
    engine |= {"expert_engine": "llama", "vram_reserve_mib": 1, "pcie_frac": 0.5, "adapt_swaps": 1, "ple_io": "disk"}
    engine |= {"ram_budget_gib": 1.5, "tensor_split": "3,1", "rpc": "a:1"}
    files = {name: f"{name}.bin" for name in ("chat_template", "mmproj", "mtp", "expert_profile")}
    server = {"host": "::1", "port": 1, "api_key": "open sesame", "queue": 3}
    configure(home, "\n".join(f"{k} = {v!r}" for k, v in ({"format": 1} | engine | files | server).items()))
    assert resolve(EngineOptions, {}) == EngineOptions(**engine, **{k: home / v for k, v in files.items()})
    assert resolve(ServerOptions, {}) == ServerOptions(**server)


@pytest.mark.parametrize("key", ["", "  ", " sesame", "sesame\n", "ses\tame", "sesamé", "sesame" * 1000], ids=range(7))
@pytest.mark.parametrize("source", ["--api-key", "STRATA_API_KEY", "api_key in"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(home, monkeypatch, key, source):
    if source == "STRATA_API_KEY":
        monkeypatch.setenv(source, key)
    elif source == "api_key in":
        configure(home, f"api_key = {json.dumps(key)}")
    with pytest.raises(StrataError, match=f"^{source} .*API key") as refusal:
        resolve(ServerOptions, {"api_key": key if source == "--api-key" else None})
    assert "ses" not in str(refusal.value).replace(str(home), "")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "my-pc"])
def test_a_server_beyond_loopback_needs_a_key_or_an_outright_no(home, monkeypatch, host):
    with pytest.raises(StrataError, match=r"STRATA_API_KEY.*--no-api-key"):
        resolve(ServerOptions, {"host": host})
    assert resolve(ServerOptions, {"host": host, "api_key": "k"}).host == host
    assert resolve(ServerOptions, {"host": host, "no_api_key": True}).host == host
    configure(home, f"host = '{host}'\nno-api-key = true")
    assert resolve(ServerOptions, {}).no_api_key
    monkeypatch.setenv("STRATA_NO_API_KEY", "False")
    with pytest.raises(StrataError, match="--no-api-key"):
        resolve(ServerOptions, {})


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost", "LocalHost", "strata.localhost"])
def test_a_server_on_loopback_needs_no_key(home, host):
    assert resolve(ServerOptions, {"host": host}).host == host


def test_a_mistake_is_put_down_to_the_place_that_won(home, monkeypatch):
    configure(home, "threads = 0")
    monkeypatch.setenv("strata_threads", "-1")
    monkeypatch.setenv("STRATA_KV", "")
    assert resolve(EngineOptions, {"threads": "2"}) == EngineOptions(threads=2)
    with pytest.raises(StrataError, match=r"^--threads can't be 'x'"):
        resolve(EngineOptions, {"threads": "x"})
    with pytest.raises(StrataError, match=r"^STRATA_THREADS can't be '-1'"):
        resolve(EngineOptions, {})


def test_times_take_units_and_origins_are_written_as_browsers_send_them(home):
    options = resolve(ServerOptions, {"idle_unload": "1.5 M", "allow_origin": "HTTPS://A.example:443/, http://b:81"})
    assert (options.idle_unload, options.allow_origin) == (90, "https://a.example,http://b:81")
    with pytest.raises(StrataError, match="an origin such as"):
        resolve(ServerOptions, {"allow_origin": "example.com"})


def test_sampling_comes_from_the_settings_then_the_gguf_then_the_generation_config():
    gguf = {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.800000011920929, "general.sampling.top_k": -5}
    published = {"temperature": 0.1, "top_p": 0.1, "top_k": 20}
    assert default_sampling(EngineOptions(temperature=0), gguf, published) == Sampling(
        temperature=0, top_p=0.8, top_k=20, min_p=0.05, repeat_penalty=1
    )


def test_the_manual_lists_every_option():
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    names = [field.name.replace("_", "-") for kind in (EngineOptions, ServerOptions) for field in option_fields(kind)]
    assert [name for name in names if not re.search(f"`--{name}[ `]", page)] == []
