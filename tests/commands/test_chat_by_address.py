"""`strata chat --server`, and tools through it: the real program, on a server whose models are scripted."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import strata_cli
from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.progress import Reporter
from strata_cli.clients.address import named_server
from strata_cli.clients.named_servers import refuse_engine_flags, with_packs
from strata_cli.llama.parent.isolated import quantize
from strata_cli.packs.packer import Packer
from strata_cli.server.host import SwapPolicy
from strata_cli.sessions.database import ChatStore
from strata_cli.sessions.launch import Launch
from strata_cli.tui.app import ChatApp
from tests.support.chat_user import User, piloted
from tests.support.encoders import TinyBert
from tests.support.mcp_server import Setup, calling
from tests.support.program import STRATA, eventually, fails, is_gone, serving, start, succeeds
from tests.support.scripted import ScriptedLoader, ScriptedModel, hosting

pytestmark = pytest.mark.usefixtures("home")

KEY = {"STRATA_API_KEY": "sesame"}


@contextmanager
def server_of(*models):
    with hosting(ScriptedLoader(*models), SwapPolicy(0, 0, (0, 0)), api_key="sesame") as (host, client):
        eventually(lambda: host.loads)
        yield str(client.base_url).rstrip("/")


@contextmanager
def answering_always(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def why_not(address, key=None):
    with pytest.raises(StrataError) as refusal:
        with_packs(named_server(address, key), Reporter())
    return str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("desk", "http://desk:8080"),
        (" http://Desk:9/v1/ ", "http://desk:9"),
        ("[::1]:9", "http://[::1]:9"),
        ("https://desk/strata/v1", "https://desk/strata"),
    ],
)
def test_an_address_is_taken_as_people_type_it(typed, url):
    assert named_server(typed, None).url == url


def test_whatever_is_wrong_with_a_server_is_named():
    for typed in ("", "ftp://desk", "desk:port", "http://[", "a b", "a..b"):
        assert "takes an address" in why_not(typed)
    assert "no name or password" in why_not("http://me:secret@desk")
    assert "HTTP can't carry" in why_not("desk", "sésame")
    with server_of(ScriptedModel("Hi")) as url:
        assert "needs an API key" in why_not(url) and "refuses this API key" in why_not(url, "wrong")
        assert "TLS failed" in why_not(url.replace("http", "https"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Can't reach a server" in why_not(f"127.0.0.1:{unused.getsockname()[1]}")
    for status, body in ((200, b"<html>"), (404, b"{}"), (200, b"[]"), (200, b'{"build_info": "b6000"}')):
        with answering_always(status, body) as address:
            assert "not a Strata server" in why_not(address)
    with answering_always(200, b'{"build_info": "strata-99.0"}') as address:
        assert f"is Strata 99.0, and this is {strata_cli.__version__}" in why_not(address)
    with pytest.raises(StrataError, match="--threads can't be used with --server"):
        refuse_engine_flags(EngineOptions(threads=2, given=("threads", "top_k", "max_context")))


def test_a_server_that_is_still_loading_is_waited_for():
    class Opener(Reporter):
        def task(self, *arguments):
            loader.gate.set()
            return super().task(*arguments)

    loader = ScriptedLoader(ScriptedModel("Hi"))
    loader.gate.clear()
    with hosting(loader) as (_, client):
        assert with_packs(named_server(str(client.base_url), None), Opener()).packs == ["scripted"]


@pytest.mark.slow
def test_one_answer_comes_from_the_named_pack_and_needs_nothing_here(home):
    first, second = ScriptedModel("One", name="first"), ScriptedModel("Two", name="second")
    second.engine.info.plan.gpus = ("CUDA0",)
    with server_of(first, second) as url:
        assert succeeds("chat", "--server", url, "-p", "Hi", env=KEY).stdout == "One\n"
        result = succeeds("chat", "second", "--server", url, "--api-key", "sesame", "-p", "Hi", "--top-k", 3)
        assert result.stdout == "Two\n" and "without CUDA0, which has too little free VRAM" in result.stderr
        assert "one of these: second, first" in fails("chat", "org/repo", "--server", url, "-p", "Hi", env=KEY)
    assert second.engine.requests[0].sampling.top_k == 3 and not home.exists()


@pytest.mark.slow
def test_with_no_terminal_only_allowed_tools_run(home):
    server, model = Setup(home), ScriptedModel(calling("echo", text="hi") + calling("die"), "Done", calling("echo"))
    with server_of(model) as url:
        command = ("chat", "--server", url, "-p", "Go", "--allow-tool", "test/echo")
        result = succeeds(*command, "-c", stdin="y\n", env=KEY)
        assert result.stdout == "Done\n" and "--allow-tool test/die allows it" in result.stderr
        assert server.logged("call") == ["echo"] and not model.engine.requests[0].cache_scope.on_disk
        assert "--max-tool-calls raises it" in fails(*command, "--max-tool-calls", 2, env=KEY)
    with closing(ChatStore()) as store:
        saved = [(entry.role, entry.failed) for entry in store.latest().entries[1:]]
    assert saved == [("assistant", False), ("tool", False), ("tool", True), ("assistant", False)]


@pytest.mark.slow
def test_ctrl_c_again_and_again_leaves_no_busy_server(home):
    server = Setup(home, autoApprove=["freeze"])
    with server_of(ScriptedModel(calling("freeze"))) as url:
        process = start("chat", "--server", url, "-p", "Go", env=KEY)
        eventually(lambda: server.logged("call"))
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)
    assert is_gone(int(server.logged("start")[0]))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_on_a_terminal_one_answer_asks(home):
    server, (terminal, child_end) = Setup(home), os.openpty()
    with server_of(ScriptedModel(calling("die") + calling("echo", text="hi"), "Done")) as url:
        command = [*STRATA, "chat", "--server", url, "--api-key", "sesame", "-p", "Go"]
        process = subprocess.Popen(command, stdin=child_end, stdout=subprocess.PIPE, stderr=child_end)
        os.close(child_end)
        os.write(terminal, b"y\n")  # before any call has been shown
        for answer in (b"\n", b"y\n"):
            shown = b""
            while b"Run it?" not in shown:
                shown += os.read(terminal, 2**16)
            os.write(terminal, answer)
        assert process.communicate()[0] == b"Done\n"
    os.close(terminal)
    assert b'"text": "hi"' in shown and server.logged("call") == ["echo"]


@piloted
async def test_the_app_uses_tools_and_switches_among_the_servers_packs(home):
    Setup(home, autoApprove=["echo"])
    first = ScriptedModel(calling("echo", text="hi", times=200), "One", name="first")
    with server_of(first, ScriptedModel("Two", name="second")) as url:
        server = with_packs(named_server(url, "sesame"), Reporter())
        async with ChatApp(Launch(None, EngineOptions(), server_packs=server.packs), server).run_test() as pilot:
            user = User(pilot)
            await user.send("Go")
            await user.send("/model none")
            await user.sees("has no pack called none")
            await user.send("/model")
            await user.sees("Choose a model")
            await pilot.press(*"sec", "enter")
            await user.send("Again")
            assert user.texts == ["Go", "", "hi" * 200, "One", "Again", "Two"]
            assert user.app.chat.entries[-1].author == "second"


@pytest.mark.slow
@piloted
async def test_only_chat_models_are_offered(tiny, tmp_path):
    packer = Packer(quantize, Reporter())
    for name, path in (("letters", tiny), ("vectors", TinyBert().write(tmp_path / "bert"))):
        packer.build(packer.find(str(path)), name)
    assert Launch(None, EngineOptions()).pack_names() == ["letters"]
    with serving("letters") as running:
        server = with_packs(named_server(running.url, None), Reporter())
        async with ChatApp(Launch(None, EngineOptions(), server_packs=server.packs), server).run_test() as pilot:
            user = User(pilot)
            await user.until(lambda: user.app.responder and user.app.launch.pack_names() == ["letters"])
            await user.send("/model none")
            await user.sees("one of these: letters.")
            await user.send("/model")
            await user.sees("Choose a model")
            assert "letters" in user.screen and "vectors" not in user.screen and "vectors" in server.packs
