"""A real server on SmolLM2, through the official SDKs."""

import http.client
import json
import random
import signal
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import psutil
import pytest

from tests.support.program import ROOT, eventually, fails, is_gone, serving, strata, succeeds
from tests.support.rpc_device import rpc_device

TWO_LINES = [{"role": "user", "content": "Write exactly these two lines and nothing else:\nALPHA\nBETA"}]
ENDLESS = {"messages": TWO_LINES, "max_tokens": 1500, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def server(smol):
    with serving(smol, "--max-context", 2048, "--prefix-cache-mib", 32) as running:
        yield running


@pytest.fixture
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def test_a_stop_on_the_last_allowed_token_is_a_stop_on_every_api(server, sdk, claude):
    cap = server.ok("/tokenize", prompt="ALPHA\n")["count"]
    request = {"model": "any", "messages": TWO_LINES, "max_tokens": cap, "extra_body": {"temperature": 0}}
    for stop, text, reason, message_reason in (
        (["\n"], "ALPHA", "stop", "stop_sequence"),
        ([], "ALPHA\n", "length", "max_tokens"),
    ):
        chunks = list(
            sdk.chat.completions.create(**request, stop=stop, stream=True, stream_options={"include_usage": True})
        )
        whole = sdk.chat.completions.create(**request, stop=stop)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason, whole.usage.completion_tokens) == (
            text,
            reason,
            cap,
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == text
        assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == (reason, cap)
        with claude.messages.stream(**request, stop_sequences=stop) as stream:
            streamed = stream.get_final_message()
        for message in (streamed, claude.messages.create(**request, stop_sequences=stop)):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
                text,
                message_reason,
                "".join(stop) or None,
            )
    inputs = claude.messages.count_tokens(model="any", messages=TWO_LINES).input_tokens
    assert inputs == message.usage.input_tokens + message.usage.cache_read_input_tokens == whole.usage.prompt_tokens


def test_stream_helpers_parsing_and_continuation(sdk, claude):
    with sdk.chat.completions.stream(
        model="any", messages=TWO_LINES, temperature=0, logprobs=True, top_logprobs=3
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.message.content == "".join(entry.token for entry in choice.logprobs.content) == "ALPHA\nBETA"
    assert all(
        entry.top_logprobs[0].logprob == entry.logprob and len(entry.top_logprobs) == 3
        for entry in choice.logprobs.content
    )
    with sdk.responses.stream(model="any", input=TWO_LINES, temperature=0) as stream:
        assert stream.get_final_response().output_text == "ALPHA\nBETA"
    begun = [*TWO_LINES, {"role": "assistant", "content": "ALPHA"}]
    assert (
        claude.messages.create(model="any", messages=begun, max_tokens=9, extra_body={"temperature": 0}).content[0].text
        == "\nBETA"
    )
    shape = {"type": "json_object"}
    answer = sdk.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Give a JSON object with a name."}],
        response_format=shape,
        temperature=0,
        max_tokens=200,
    )
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    assert sdk.models.list().data[0].id == claude.models.list().data[0].id


def test_completions_score_a_batch_of_token_ids_as_an_evaluation_harness_needs(server):
    texts = ["The capital of France is Paris", "One, two, three. " * 30]
    prompts = [server.ok("/tokenize", prompt=text)["tokens"] for text in texts]
    assert server.ok("/detokenize", tokens=prompts[0])["prompt"] == texts[0]
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    first, second = (
        server.ok("/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=1)["choices"] for _ in range(2)
    )
    for prompt, text, choice, again in zip(prompts, texts, first, second, strict=True):
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (
            choice["text"].startswith(text)
            and len(scores) == len(tops) == len(prompt) + 1
            and scores[0] is tops[0] is None
        )
        assert scores[-1] == max(tops[-1].values()) and scores[1:] == pytest.approx(
            again["logprobs"]["token_logprobs"][1:], abs=0.3
        )
    assert first[0]["logprobs"]["token_logprobs"][-2] == pytest.approx(-0.756, abs=0.3)
    assert (
        server.post("/v1/completions", prompt=[10**6]).status_code
        == server.post("/detokenize", tokens=[-1]).status_code
        == 400
    )


def test_seeds_choices_and_logit_bias(server):
    def texts(**options):
        return [
            choice["text"]
            for choice in server.ok("/v1/completions", prompt="Once", max_tokens=6, temperature=1.5, **options)[
                "choices"
            ]
        ]

    texts()
    texts(n=3, seed=1)  # so that the prompt is cached for both, and the batches are the same
    assert texts(n=3, seed=1) == texts(n=3, seed=1) and len(set(texts(n=3, seed=1))) == 3
    (cat,) = server.ok("/tokenize", prompt=" cat")["tokens"]
    assert texts(logit_bias={cat: 100}) == [" cat" * 6]


def test_overflow_is_worded_as_each_agent_expects(server):
    long = [{"role": "user", "content": "cat dog " * 2000}]
    error = server.post("/v1/chat/completions", messages=long, stream=True).json()["error"]
    assert error["code"] == "context_length_exceeded" and "maximum context length is 2048 tokens" in error["message"]
    assert server.post("/v1/messages", messages=long).json()["error"]["message"].startswith("prompt is too long: 40")
    failed = server.post("/v1/responses", input=long, stream=True)
    assert failed.status_code == 200 and "response.failed" in failed.text and "context_length_exceeded" in failed.text
    nearly = [{"role": "user", "content": "cat dog " * 1004}]
    assert (
        server.ok("/v1/messages", messages=nearly, max_tokens=32_000, ignore_eos=True)["stop_reason"]
        == "model_context_window_exceeded"
    )


def test_logs_and_metrics_count_requests_and_hold_no_text(server):
    server.ok("/v1/completions", prompt="Secret plans", max_tokens=3, ignore_eos=True)
    line = eventually(lambda: [line for line in server.log().splitlines() if "wrote=3 " in line])[-1]
    assert (
        all(field in line for field in ("read=", "reused=", "tok/s", "finish=max_tokens", "expert_hits="))
        and "Secret" not in server.log()
    )
    assert 'strata_replies_total{api="completions",cause="max_tokens"}' in server.metrics()


def mixed_request(server, number):
    choice = random.Random(number)
    text = f"Topic {number % 23}. " + "Some words. " * choice.randrange(8)
    dropped = number % 3 == 0
    path, body = choice.choice(
        [
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "n": choice.choice([1, 1, 2])}),
            ("/v1/completions", {"prompt": text, "stop": ["."], "logprobs": 1}),
            ("/v1/messages", {"messages": [{"role": "user", "content": text}]}),
            ("/v1/responses", {"input": text}),
        ]
    )
    cap = 1500 if dropped else choice.randrange(1, 8)
    body |= {"max_tokens": cap, "max_output_tokens": cap, "ignore_eos": True, "stream": choice.random() < 0.5}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)) as link:
        link.request("POST", path, json.dumps(body))
        if dropped:
            time.sleep(choice.random() * 0.8)
            return None
        response = link.getresponse()
        return response.status, b'"error":{' in response.read()


def test_500_mixed_requests_with_drops_leave_no_error_no_stuck_slot_and_flat_memory(server):
    processes, memory = (psutil.Process(server.record.pid), server.engine_process()), []
    with ThreadPoolExecutor(16) as pool:
        for numbers in (range(200), range(200, 500)):
            assert set(pool.map(lambda number: mixed_request(server, number), numbers)) == {None, (200, False)}
            eventually(lambda: (status := server.engine_status())["running"] + status["waiting"] == 0, 5)
            memory.append(sum(process.memory_info().rss for process in processes))
    assert memory[1] - memory[0] < 25 * 2**20
    assert (
        "finish=cancelled" in server.log() and "finish=failed" not in server.log() and "Traceback" not in server.log()
    )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_killing_the_engine_gives_an_error_event_and_the_next_request_works(server, path):
    with server.http.stream("POST", path, json=ENDLESS | {"stream": True, "input": "Hi"}) as response:
        lines = response.iter_lines()
        next(line for line in lines if "delta" in line and "assistant" not in line)
        server.engine_process().kill()
        last = [line for line in lines if line.startswith("data: {")][-1]
    assert '"error"' in last and "The engine stopped: it was killed" in last
    assert server.ok("/v1/chat/completions", messages=TWO_LINES)["choices"][0]["message"]["content"] == "ALPHA\nBETA"


def test_chat_attaches_to_a_server_that_has_the_model(server, smol):
    result = succeeds("chat", smol, "-p", TWO_LINES[0]["content"], "--temperature", 0)
    assert result.stdout == "ALPHA\nBETA\n" and server.url in result.stderr and "Loading" not in result.stderr
    assert "context of 2,048" in fails("chat", smol, stdin="cat dog " * 2000)


def test_connect_prints_settings_with_the_real_context(server):
    def settings(client):
        return succeeds("connect", client, "--port", server.record.port).stdout

    claude, codex = json.loads(settings("claude-code"))["env"], tomllib.loads(settings("codex"))
    assert (claude["ANTHROPIC_BASE_URL"], claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (server.url, "2048")
    assert (codex["model_context_window"], codex["model_providers"]["strata"]["base_url"]) == (2048, f"{server.url}/v1")
    assert (
        json.loads(settings("opencode"))["provider"]["strata"]["models"][server.record.model]["limit"]["context"]
        == 2048
    )
    assert "max_length=2048" in settings("lm-eval")


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_every_example_runs(server, smol, example, tmp_path):
    if example.name == "evaluate.py":
        pytest.importorskip("lm_eval")
    if example.name == "notes.py":
        succeeds("pack", "minilm")
        notes = {"tea": "Green tea wants cooler water.", "trip": "Ada moved to Paris.", "car": "The tyres are new."}
        for name, text in notes.items():
            (tmp_path / f"{name}.md").write_text(text)
    more = [tmp_path, "Which city did Ada move to?"] if example.name == "notes.py" else []
    argument = smol if example.name in ("python_api.py", "classify.py") else server.url
    result = subprocess.run([sys.executable, example, argument, *more], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    assert {"evaluate.py": "exact_match"}.get(example.name, "Paris") in result.stdout


@pytest.mark.slow
def test_sigterm_ends_open_streams_cleanly(home, tiny):
    with serving(tiny, "--api-key", "sesame", "--spec", 0) as running:
        engine = running.engine_process()
        assert "sesame" not in " ".join(psutil.Process(running.record.pid).cmdline())
        assert running.url in succeeds("status").stdout
        assert "Address already in use" in fails("serve", tiny, "--background", "--port", running.record.port)
        with running.http.stream("POST", "/v1/chat/completions", json=ENDLESS | {"stream": True, "n": 16}) as response:
            psutil.Process(running.record.pid).send_signal(signal.SIGTERM)
            text = response.read().decode()
        assert "shutting down" in text and text.endswith("data: [DONE]\n\n")
        eventually(lambda: is_gone(running.record.pid) and is_gone(engine.pid))
    assert strata("status").returncode == 3


@pytest.mark.slow
def test_after_a_crash_no_orphan_is_left_and_no_stranger_is_signalled(home, tiny):
    with (
        serving(tiny) as running,
        subprocess.Popen([sys.executable, "-c", "input()", "serve"], stdin=subprocess.PIPE) as stranger,
    ):
        engine = running.engine_process()
        psutil.Process(running.record.pid).kill()
        eventually(lambda: is_gone(engine.pid))
        record = home / "servers" / f"{running.record.pid}.json"
        record.with_stem(str(stranger.pid)).write_text(
            json.dumps(json.loads(record.read_text()) | {"pid": stranger.pid})
        )
        assert "No server" in succeeds("stop").stdout and strata("status").returncode == 3
        assert stranger.poll() is None
        stranger.kill()
    with serving(tiny) as running:
        assert "Stopped" in succeeds("stop").stdout and is_gone(running.record.pid)


@pytest.mark.slow
def test_a_background_start_shows_what_the_model_goes_without(home, tiny):
    with rpc_device() as (endpoint, _):
        try:
            started = succeeds(
                "serve", tiny, "--background", "--port", 0, "--rpc", endpoint, "--vram-reserve-mib", 10**8
            )
        finally:
            strata("stop")
    assert started.stderr.count("RPC0 has too little free VRAM") == 1


@pytest.mark.slow
def test_a_background_start_that_fails_gives_the_reason_and_a_public_address_a_warning(home, tiny):
    public = ("--host", "0.0.0.0", "--no-api-key")
    result = strata("serve", tiny, "--background", "--port", 0, *public, "--max-context", 10**6)
    assert result.returncode == 1 and "Error: --max-context 1,000,000 is past" in result.stderr
    assert "it has no key" in " ".join(result.stderr.split())
