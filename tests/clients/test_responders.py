"""Whether a chat may answer from a server that already has its model."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.base.settings import resolve
from strata_cli.clients.registry import RunningServer, registered
from strata_cli.clients.responders import server_responder
from tests.support.scripted import ScriptedModel, scripted_server

pytestmark = pytest.mark.usefixtures("home")


class Listener(Reporter):
    said = ""

    def notice(self, text):
        self.said += text + "\n"


@contextmanager
def running(model, *, starting=False):
    with scripted_server(model) as client:
        url, context = str(client.base_url).rstrip("/"), 0 if starting else model.engine.info.plan.context
        with registered(RunningServer(0, url, model.name, context, 1, False, None, "", starting)):
            yield


def chat_with(**flags):
    """Whether the server answers, and what the user is told."""
    spec, listener = SimpleNamespace(name="scripted", options=resolve(EngineOptions, flags)), Listener()
    return server_responder(spec, listener) is not None, listener.said


def test_a_server_does_not_answer_for_settings_that_it_lacks(monkeypatch):
    with running(ScriptedModel("Hi")):
        assert chat_with(threads=1)[0]
        for name, value in {"lora": "a.gguf", "chat_template": "a.jinja", "mmproj": "a.gguf", "rope_scale": 2}.items():
            with monkeypatch.context() as patch:
                patch.setenv(f"STRATA_{name.upper()}", str(value))
                by_variable = chat_with()
            for is_used, said in (chat_with(**{name: value}), by_variable):
                assert not is_used and f"--{name.replace('_', '-')}" in said


def test_the_context_of_a_server_that_is_starting_counts_too():
    with running(ScriptedModel("Hi"), starting=True):
        assert [chat_with(max_context=tokens)[0] for tokens in (100_000, 100_001)] == [True, False]


def test_a_servers_own_lora_is_named_and_serves_a_chat_that_asks_for_it(home, tmp_path):
    model, lora = ScriptedModel("Hi"), tmp_path / "pirate.gguf"
    model.engine.spec.options = EngineOptions(lora=lora)
    with running(model):
        for is_used, said in (chat_with(), chat_with(lora=lora)):
            assert is_used and f"runs it with --lora {lora}" in said
        assert not chat_with(lora=f"{lora}:0.5")[0]
        (home / "config.toml").write_text("rope_scale = 2")
        assert not chat_with()[0]
