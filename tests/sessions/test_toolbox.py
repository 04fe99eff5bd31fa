import json
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import psutil
import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

from strata_cli.base.progress import Reporter
from strata_cli.chat.conversation import Tool
from strata_cli.sessions.tools import connection
from strata_cli.sessions.tools.toolbox import ServerTool, Toolbox, ToolSettings
from tests.support.mcp_server import Setup
from tests.support.program import AWKWARD_WORDS, eventually, is_gone, write_program


class Listener(Reporter):
    said = ""

    def notice(self, text):
        self.said += text + "\n"


@contextmanager
def started(**settings):
    """Yields the toolbox, a function that calls a tool, and who hears the notices."""
    with closing(Toolbox(ToolSettings(**settings))) as toolbox:
        toolbox.start(listener := Listener())
        yield toolbox, lambda name, **arguments: toolbox.call(toolbox.tools[name], arguments, listener), listener


def test_a_server_gets_only_the_variables_that_its_entry_names_and_not_the_current_folder(home, monkeypatch):
    for name in ("HF_TOKEN", "STRATA_API_KEY", "WANTED"):
        monkeypatch.setenv(name, f"secret {name}")
    Setup(home, env={"GIVEN": "${WANTED}", "DEBUG": True, "PORT": 80})
    with started() as (_, call, _):
        seen = json.loads(call("environment")[0])
        assert "image/png was left out" in call("picture")[0]
    assert [name for name, value in seen.items() if "secret" in value] == ["GIVEN"]
    assert (seen["GIVEN"], seen["DEBUG"], seen["PORT"], seen["folder"]) == ("secret WANTED", "true", "80", str(home))


def test_a_servers_arguments_stay_text(home):
    source = "import json, sys\nopen('arguments', 'w').write(json.dumps(sys.argv[1:]))"
    write_program(home / "bin" / "npx", source)
    Setup(home, command="npx", args=AWKWARD_WORDS, env={"PATH": str(home / "bin")})
    with started():
        assert json.loads((home / "arguments").read_text()) == AWKWARD_WORDS and not (home / "made").exists()


def test_structured_data_is_kept_unless_the_text_repeats_it(home):
    Setup(home)
    beside = {"structuredContent": {"found": ["Alpha Centauri"]}}
    with started() as (_, call, _):
        assert call("echo", text="Found 1", beside=beside)[0] == 'Found 1\n{"found": ["Alpha Centauri"]}'
        assert call("echo", text="Alpha Centauri", beside=beside)[0] == "Alpha Centauri"


def test_servers_that_do_not_start_are_explained_and_the_rest_are_used(home):
    others = {
        "absent": {"command": "no-such-program -y thing"},
        "broken": {"command": sys.executable, "args": ["-c", "exit('Set a token first')", "."]},
        "unset": {"url": "${input:address}"},
        "mistyped": {"url": "localhost/mcp"},
    }
    Setup(home, others, trust=True, disabledTools=["die"])
    with started(allowed=["ehco"]) as (toolbox, _, listener):
        assert list(toolbox.tools) == ["echo", "wait", "freeze", "environment", "picture", "fail"]
    causes = ('arguments in "args"', "Set a token first", "ask for ${input:address}", "http://", "ignores: trust")
    assert all(cause in listener.said for cause in (*causes, "ehco matches no tool", '"." means that')), listener.said


def test_a_server_that_never_answers_is_given_up(home, monkeypatch):
    monkeypatch.setattr(connection, "_START_SECONDS", 0.2)
    Setup(home, args=["-c", "import sys; sys.stdin.read()"])
    with started() as (toolbox, _, listener):
        assert toolbox.tools == {} and "gave no answer in 0.2 s" in listener.said


def test_a_server_that_hangs_or_is_killed_while_idle_is_started_again(home):
    server = Setup(home, timeout=1)
    with started() as (_, call, _):
        text, failed = call("freeze")
        assert failed and "no answer in 1 s" in text
        assert call("echo", text="hi") == ("hi", False)
        psutil.Process(int(server.logged("start")[1])).kill()
        assert call("echo", text="ho") == ("ho", False)
    assert [is_gone(int(pid)) for pid in server.logged("start")] == [True] * 3


def test_a_stopped_call_ends_a_server_that_is_too_busy_to_hear_of_it(home, monkeypatch):
    class Impatient(Reporter):
        @contextmanager
        def task(self, *_):
            yield lambda _: server.logged("call") and sys.exit()

    monkeypatch.setattr(connection, "_PROBE_SECONDS", 0.5)
    server = Setup(home)
    with started() as (toolbox, _, _):
        with pytest.raises(SystemExit):
            toolbox.call(toolbox.tools["freeze"], {}, Impatient())
        eventually(lambda: is_gone(int(server.logged("start")[0])))


def test_tools_of_one_name_are_told_apart_and_allowed_apart(home):
    Setup(home, {"other": Setup(home).entry | {"includeTools": ["echo"]}}, alwaysAllow=["fail"])
    with started(allowed=["other/*", "pic*"]) as (toolbox, _, _):
        allowed = [name for name, tool in toolbox.tools.items() if toolbox.is_allowed(tool)]
        assert allowed == ["picture", "fail", "other_echo"] and "test_echo" in toolbox.tools
        assert not toolbox.is_allowed(ServerTool(toolbox.servers[0], Tool("other/echo")))


@contextmanager
def http_server(transport):
    server = MCPServer("adder", log_level="CRITICAL")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    inner = server.sse_app() if transport == "sse" else server.streamable_http_app()

    async def guarded(scope, receive, send):
        is_known = scope["type"] != "http" or (b"authorization", b"Bearer sesame") in scope["headers"]
        await (inner if is_known else Response(status_code=401))(scope, receive, send)

    web = uvicorn.Server(uvicorn.Config(guarded, log_config=None, timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/{transport}"
        finally:
            web.should_exit = True
            thread.join()


@pytest.mark.parametrize("transport", ["mcp", "sse"])
def test_a_server_at_a_url_is_called_with_its_headers_and_may_go_away(home, monkeypatch, transport):
    monkeypatch.setenv("TOKEN", "sesame")
    with closing(Toolbox(ToolSettings(off=True))) as toolbox:
        with http_server(transport) as url:
            web = {"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}}
            Setup(home, {"web": web, "keyless": {"serverUrl": url + "?key=${TOKEN}"}}, disabled=True)
            toolbox.restart(listener := Listener())
            assert toolbox.call(toolbox.tools["add"], {"a": 2, "b": 3}, listener) == ("5", False)
            assert toolbox.call(toolbox.tools["add"], {"a": "two"}, listener)[1]
        text, failed = toolbox.call(toolbox.tools["add"], {"a": 2, "b": 3}, listener)
    assert failed and "can't be reached" in text
    assert "HTTP 401" in listener.said and "sesame" not in listener.said


def test_a_chat_with_no_servers_does_not_import_the_sdk(home):
    script = """
import sys
import strata_cli.commands.one_answer
from strata_cli.tui.app import ChatApp, Launch, Reporter
ChatApp(Launch(None, None)).toolbox.start(Reporter())
print("mcp" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
