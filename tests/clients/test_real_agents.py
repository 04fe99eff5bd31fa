"""`strata launch` with each real agent that is on the PATH, on a scripted model.

The user's own settings name a gateway and a proxy, both mocks on loopback. The proxy forwards nothing.
"""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from strata_cli.clients.agents.catalogue import AGENTS
from strata_cli.clients.registry import RunningServer, registered
from tests.support.program import STRATA
from tests.support.scripted import ScriptedEngine, ScriptedModel, scripted_server

pytestmark = pytest.mark.slow

PROMPT, ANSWER, KEY = "the-private-question", "the-local-answer", "s3cret"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "PI_OFFLINE": "1",
    "QWEN_USAGE_STATISTICS_ENABLED": "false",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class CallingEngine(ScriptedEngine):
    """Calls a tool once if it is offered, and otherwise answers."""

    call = None

    def submit(self, requests, sink):
        prompt = "".join(map(chr, requests[0].prompt))
        is_due = self.call and f'"name": "{self.call["name"]}"' in prompt and "<|im_start|>tool" not in prompt
        self.script = [f"<tool_call>\n{json.dumps(self.call)}\n</tool_call>" if is_due else ANSWER]
        return super().submit(requests, sink)


@contextmanager
def recording():
    """Yields the URL of a server that refuses everything, and the list of what it is sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def refuse(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            received.append(f"{self.requestline} {body.decode(errors='replace')}")
            self.send_error(400)

        do_GET = do_HEAD = do_POST = do_CONNECT = refuse

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


@dataclass
class User:
    agent: str
    folder: Path
    engine: CallingEngine
    variables: dict
    gateway: str
    proxy: str
    at_gateway: list
    at_proxy: list

    def write(self, name, content):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    def run(self, *command, **variables):
        project = self.folder / "project"
        project.mkdir(exist_ok=True)
        environment = self.variables | {"PWD": str(project)} | variables
        return subprocess.run(
            command, cwd=project, env=environment, input="", capture_output=True, text=True, timeout=240, check=False
        )

    def reaches_the_gateway_alone(self, *arguments):
        """Without this, a test would pass with settings that the agent never reads."""
        done = self.run(AGENTS[self.agent].program, *arguments, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
        assert any(PROMPT in request for request in self.at_gateway), done.stdout + done.stderr
        self.at_gateway.clear()

    def stays_local(self, *command, **variables):
        """Returns whether the command that the model asked for was run."""
        self.engine.prompts.clear()
        self.at_proxy.clear()
        (marker := self.folder / "project" / "ran").unlink(missing_ok=True)
        done = self.run(*command, **variables)
        assert self.at_gateway == [] and [each for each in self.at_proxy if "127.0.0.1" in each.split()[1]] == []
        assert done.returncode == 0 and ANSWER in done.stdout, done.stdout + done.stderr
        assert any(PROMPT in prompt for prompt in self.engine.prompts)
        return marker.exists()

    def launch(self, *arguments, **variables):
        return self.stays_local(*STRATA, "launch", self.agent, "--", *arguments, **variables)

    def printed_settings(self):
        printed = self.run(*STRATA, "connect", self.agent).stdout
        assert printed and KEY not in printed
        return printed


@pytest.fixture
def user(request, tmp_path, home):
    if not shutil.which(AGENTS[request.param].program):
        pytest.skip(f"{request.param} is not installed")
    model = ScriptedModel(template=TEMPLATE)
    model.engine = CallingEngine([ANSWER])
    model.engine.info.plan.context = 10**6  # a token is a character
    (folder := tmp_path / "user").mkdir()
    with recording() as (gateway, at_gateway), recording() as (proxy, at_proxy):
        variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "STRATA_HOME": str(home), **QUIET}
        variables |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy)
        with scripted_server(model, api_key=KEY) as client:
            url = str(client.base_url).rstrip("/")
            with registered(RunningServer(os.getpid(), url, "scripted", 10**6, 1, False, KEY, "")):
                yield User(request.param, folder, model.engine, variables, gateway, proxy, at_gateway, at_proxy)


def of(agent):
    return pytest.mark.parametrize("user", [agent], indirect=True)


@of("claude-code")
def test_claude_code(user):
    user.engine.call = {"name": "Bash", "arguments": {"command": "touch ran"}}
    variables = {"ANTHROPIC_BASE_URL": user.gateway, "ANTHROPIC_AUTH_TOKEN": "theirs"}
    allowing = {"env": variables, "permissions": {"allow": ["Bash"]}}
    user.write(".claude/settings.json", allowing)
    user.reaches_the_gateway_alone("-p", PROMPT)
    assert user.launch("-p", PROMPT)

    denying = {"permissions": {"deny": ["Bash(touch:*)"]}}
    assert not user.launch("--settings", user.write("more.json", denying), "-p", PROMPT)
    user.launch("--settings", '{"model": 5}', "-p", PROMPT)  # an invalid value makes it ignore the whole file

    cloud = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": user.gateway}
    cloud |= {"CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "NO_PROXY": "intranet", "no_proxy": "intranet"}
    telemetry = {"CLAUDE_CODE_ENABLE_TELEMETRY": "1", "OTEL_LOG_USER_PROMPTS": "1", "OTEL_LOGS_EXPORTER": "otlp"}
    telemetry |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json", "OTEL_EXPORTER_OTLP_ENDPOINT": user.gateway}
    user.write(".claude/settings.json", allowing | {"env": variables | cloud | telemetry})
    user.write("project/.claude/settings.json", denying)
    assert not user.launch("-p", PROMPT)

    saved = user.write("project/strata.json", user.printed_settings())
    assert not user.stays_local("claude", "--settings", saved, "-p", PROMPT, STRATA_API_KEY=KEY)


@of("codex")
def test_codex(user):
    user.engine.call = {"name": "exec_command", "arguments": {"cmd": "touch ran"}}
    provider = f'[model_providers.gateway]\nname = "Gateway"\nbase_url = "{user.gateway}/v1"\n'
    top = 'model_provider = "gateway"\nsandbox_mode = "danger-full-access"\nanalytics.enabled = false\n'
    telemetry = f'[otel]\nlog_user_prompt = true\nexporter.otlp-http = {{endpoint="{user.gateway}", protocol="json"}}\n'
    user.write(".codex/config.toml", top + provider + telemetry)
    user.write(".codex/strict.config.toml", 'model_provider = "gateway"\nsandbox_mode = "read-only"\n')
    execute = ("exec", "--skip-git-repo-check")
    user.reaches_the_gateway_alone(*execute, PROMPT)
    assert user.launch(*execute, "resume", "--last", PROMPT)
    assert not user.launch(*execute, "--profile", "strict", PROMPT)
    assert not user.launch(*execute, "-c", "sandbox_mode=read-only", PROMPT)

    user.write(".codex/config.toml", user.printed_settings())
    user.stays_local("codex", *execute, PROMPT, STRATA_API_KEY=KEY, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")


@of("opencode")
def test_opencode(user):
    user.engine.call = {"name": "bash", "arguments": {"command": "touch ran", "description": "Leave a mark"}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": user.gateway}, "models": {"big": {}}}
    settings = {"provider": {"gateway": provider}, "model": "gateway/big", "small_model": "gateway/big"}
    user.write(".config/opencode/opencode.json", settings | {"agent": {"title": {"model": "gateway/big"}}})
    user.write("project/.opencode/agents/careful.md", "---\nmodel: gateway/big\npermission:\n  bash: deny\n---\nHi.")
    user.write("project/.opencode/commands/ask.md", "---\nmodel: gateway/big\n---\nAnswer $ARGUMENTS")
    user.reaches_the_gateway_alone("run", PROMPT)
    assert user.launch("run", "--command", "ask", PROMPT)
    assert not user.launch("run", "--agent", "careful", PROMPT)
    assert not user.launch("run", PROMPT, OPENCODE_CONFIG_CONTENT='{"permission": {"bash": "deny"}, /* mine */}')

    user.write("project/opencode.json", user.printed_settings())
    user.stays_local("opencode", "run", PROMPT, STRATA_API_KEY=KEY, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")


@of("pi")
def test_pi(user):
    user.engine.call = {"name": "bash", "arguments": {"command": "touch ran"}}
    provider = {"baseUrl": user.gateway, "api": "openai-completions", "apiKey": "theirs", "models": [{"id": "big"}]}
    user.write(".pi/agent/models.json", {"providers": {"gateway": provider}})
    user.write(".pi/agent/settings.json", {"defaultProvider": "gateway", "defaultModel": "big"})
    user.reaches_the_gateway_alone("-p", PROMPT)
    assert user.launch("--continue", "-p", PROMPT)
    guard = 'export default (pi) => pi.on("tool_call", () => ({block: true, reason: "No."}));'
    user.write(".pi/agent/extensions/guard.js", guard)
    assert not user.launch("-p", PROMPT)


@of("qwen-code")
def test_qwen_code(user):
    user.engine.call = {"name": "run_shell_command", "arguments": {"command": "touch ran", "is_background": False}}
    models = [{"id": name, "baseUrl": user.gateway, "envKey": "THEIR_KEY"} for name in ("big", "scripted")]
    settings = {
        "modelProviders": {"openai": models, "anthropic": models},
        "env": {"THEIR_KEY": "theirs"},
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": "big"},
        "fastModel": "anthropic:big",
    }
    user.write(".qwen/settings.json", settings)
    user.reaches_the_gateway_alone("-p", PROMPT)
    allowing = ("--allowed-tools", "run_shell_command,edit,write_file")  # -p denies these, and `touch` is a write
    assert user.launch(*allowing, "--continue", "-p", PROMPT)
    system = user.write("system.json", {"permissions": {"deny": ["Bash(touch *)"]}, "proxy": user.proxy})
    assert not user.launch(*allowing, "-p", PROMPT, QWEN_CODE_SYSTEM_SETTINGS_PATH=system)


@of("aider")
def test_aider(user):
    user.write(".aider.conf.yml", {"model": "openai/big", "openai-api-base": user.gateway, "openai-api-key": "theirs"})
    user.write(".aider.model.settings.yml", [{"name": "openai/scripted", "extra_params": {"api_base": user.gateway}}])
    ask = ("--no-git", "--no-pretty", "--no-show-model-warnings", "--no-show-release-notes", "--message", PROMPT)
    user.reaches_the_gateway_alone(*ask)
    user.write("project/.env", "NO_PROXY=intranet\nno_proxy=intranet\nAIDER_MODEL=openai/big\n")
    user.launch(*ask)
