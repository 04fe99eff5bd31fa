import dataclasses

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.settings import resolve
from tests.support.program import ROOT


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
        ("kv = int8", "line 1.*\n.*straight quotes"),
        ("kv = 'q3'", "kv in .*config.toml can't be 'q3'"),
        ("threads = true", "true and false"),
        ("max-context = 1\nmax_context = 2", "twice"),
        ("[engine]\nthreads = 1", "top level"),
        ("format = 2", "Update Strata"),
        ("rpc = 'host'", "HOST:PORT"),
    ],
)
def test_a_mistake_is_named(home, text, words):
    configure(home, text)
    with pytest.raises(StrataError, match=words):
        resolve(EngineOptions, {})


def test_the_manual_lists_every_option():
    page = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    names = [
        field.name.replace("_", "-") for kind in (EngineOptions, ServerOptions) for field in dataclasses.fields(kind)
    ]
    assert [name for name in names if f"`--{name} " not in page] == []
