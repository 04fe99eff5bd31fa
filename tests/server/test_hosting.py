"""One server, several packs: whose turn it is, and what the server says of itself meanwhile."""

import http.client
import json
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from strata_cli.base import progress
from strata_cli.base.errors import EngineError, StrataError
from strata_cli.base.progress import Reporter, TaskProgress
from strata_cli.server import activity
from strata_cli.server.host import Host, SwapPolicy
from tests.support.program import eventually
from tests.support.scripted import ScriptedLoader, ScriptedModel, hosting

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
NO_TURN, ENDLESS_TURN = SwapPolicy(0, 0, (0, 0)), SwapPolicy(3600, 0, (3600, 3600))


@pytest.fixture
def loader():
    return ScriptedLoader(*(ScriptedModel(f"I am {name}.", name=name) for name in ("b", "a", "c")))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def post(client, name):
    return client.post("/v1/chat/completions", json={"model": name, "messages": HELLO})


def ask(client, name):
    return post(client, name).json()["choices"][0]["message"]["content"]


def hold(loader, name, pool, client):
    """Starts a reply that stays open until its engine's gate is set."""
    engine = loader.models[name].engine
    engine.pause_after, before = 0, len(engine.requests)
    reply = pool.submit(ask, client, name)
    eventually(lambda: len(engine.requests) > before)
    return reply, engine.gate


def test_a_named_pack_is_loaded_and_any_other_name_gets_the_current_one(loader):
    def listed():
        return [entry["id"] for entry in client.get("/v1/models").json()["data"]]

    with hosting(loader, NO_TURN) as (_, client):
        assert listed() == ["b", "a", "c"]
        assert [ask(client, name) for name in ("gpt-5", "C", "", "org/repo", "../a")] == ["I am b.", *["I am c."] * 4]
        assert listed() == ["c", "a", "b"] and loader.loaded == ["b", "c"]
        assert [client.get(f"/v1/models/{name}").json()["id"] for name in ("a", "gpt-5")] == ["a", "c"]
        assert client.get("/v1/models/").json() == client.get("/v1/models").json()
        for route in ("/v1/messages", "/v1/responses", "/v1/messages/count_tokens"):
            for name in "ab":
                client.post(route, json={"model": name, "messages": HELLO, "input": "Hi"}).raise_for_status()
                assert loader.loaded[-1] == name


def test_a_switch_waits_for_running_replies_and_later_requests_wait_for_the_switch(loader, pool):
    with hosting(loader, NO_TURN) as (host, client):
        running, gate = hold(loader, "b", pool, client)
        replies = []
        for count, name in enumerate(("a", "b", "a", "other"), 1):
            replies.append(pool.submit(ask, client, name))
            eventually(lambda count=count: host.waiting == count)
        assert loader.loaded == ["b"]
        gate.set()
        assert [reply.result()[-2] for reply in (running, *replies)] == ["b", "a", "b", "a", "a"]
        assert loader.loaded == ["b", "a", "b"]


def test_a_newly_loaded_model_keeps_its_turn_between_one_clients_requests(loader, pool):
    with hosting(loader, ENDLESS_TURN) as (host, client):
        ask(client, "c")
        rival = pool.submit(post, client, "a")
        eventually(lambda: host.waiting)
        assert {ask(client, "c") for _ in range(10)} == {"I am c."} and loader.loaded == ["b", "c"]
        host.stop()
        assert rival.result().status_code == 503


def test_a_stale_model_finishes_its_replies_and_takes_no_more(loader, pool):
    with hosting(loader, ENDLESS_TURN) as (host, client):
        running, gate = hold(loader, "b", pool, client)
        loader.changed.add("b")
        later = [pool.submit(ask, client, name) for name in ("b", "any")]
        eventually(lambda: host.waiting == 2)
        assert loader.loaded == ["b"]
        gate.set()
        assert {reply.result() for reply in (running, *later)} == {"I am b."} and loader.loaded == ["b", "b"]


def test_a_stop_that_interrupts_an_unload_waits_for_the_saving_again(loader):
    closes = []

    def close():
        closes.append("begun")
        if len(closes) == 1:
            raise SystemExit

    loader.models["b"].engine.close = close
    with pytest.raises(SystemExit):
        Host(loader, Reporter(), idle_seconds=0.001).run()
    assert len(closes) == 2


def test_the_context_of_an_engine_that_has_started_again_is_the_one_given_out(loader):
    with hosting(loader) as (_, client):
        assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == 100_000
        engine = loader.models["b"].engine
        engine.info = SimpleNamespace(plan=replace(engine.info.plan, context=500), sees_pictures=True)
        eventually(lambda: client.get("/v1/models").json()["data"][0]["max_model_len"] == 500)


IMAGE = {"sec-fetch-mode": "no-cors", "sec-fetch-dest": "image"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"sec-fetch-site": "cross-site", **IMAGE}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, 403),
        ({"sec-fetch-site": "same-site", **IMAGE}, 400),
        ({"sec-fetch-site": "none", "sec-fetch-mode": "navigate"}, 400),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "cors", "origin": "http://localhost:3000"}, 400),
        ({"user-agent": "Mozilla/5.0", "accept-language": "en"}, 400),
        ({"sec-fetch-mode": "cors", "user-agent": "node", "accept-language": "*"}, 200),
    ],
)
def test_a_get_loads_a_pack_for_a_program_and_never_for_a_web_page(loader, headers, status):
    with hosting(loader, NO_TURN) as (_, client):
        assert client.get("/props?model=a", headers=headers).status_code == status
        assert client.get("/props", headers=headers).status_code == (403 if status == 403 else 200)
        assert ask(client, "any") == ("I am a." if status == 200 else "I am b.")


def test_a_slow_load_earns_a_longer_turn():
    assert [(SwapPolicy().seconds(load), SwapPolicy().pause(load)) for load in (0.1, 5, 60)] == [
        (10, 1),
        (20, 5),
        (240, 10),
    ]


def test_under_random_requests_and_unloading_every_reply_is_from_the_pack_that_was_named(loader, pool):
    names = random.Random(0).choices("abc", k=30)
    with hosting(loader, NO_TURN, idle_unload=0.001) as (_, client):
        assert list(pool.map(lambda name: ask(client, name), names)) == [f"I am {name}." for name in names]


def test_nothing_is_loaded_for_a_client_that_has_left_and_waiting_counts_against_the_queue(loader, pool):
    with hosting(loader, NO_TURN, queue=1) as (host, client):
        running, gate = hold(loader, "b", pool, client)
        with closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as link:
            link.request("POST", "/v1/chat/completions", json.dumps({"model": "a", "messages": HELLO}))
            eventually(lambda: host.waiting)
            assert post(client, "c").status_code == 429
        eventually(lambda: not host.waiting)
        gate.set()
        assert (running.result(), ask(client, ""), loader.loaded) == ("I am b.", "I am b.", ["b"])


@pytest.mark.parametrize(("error", "status"), [(StrataError("Too big."), 400), (EngineError("Too big."), 500)])
def test_a_pack_that_will_not_load_fails_only_its_own_requests(loader, error, status):
    loader.broken["a"] = error
    with hosting(loader, NO_TURN) as (_, client):
        refusal = post(client, "a")
        assert (refusal.status_code, refusal.json()["error"]["message"]) == (status, "Can't load a: Too big.")
        assert ask(client, "any") == "I am b."


def test_health_metrics_and_status_agree_in_every_state_and_wake_nothing(loader, pool):
    def said():
        health, metrics = client.get("/health"), client.get("/metrics").text
        state = health.json()["engine"]
        assert client.get("/_strata/status").json()["state"] == state
        assert f'strata_engine_state{{state="{state}"}} 1.0' in metrics
        return health.status_code, health.json()["status"], state

    loader.gate.clear()
    with hosting(loader, idle_unload=0.001) as (host, client):
        eventually(lambda: host.reporter.current and host.reporter.current.done)
        assert said() == (503, "loading", "loading")
        assert client.get("/_strata/status").json()["tasks"][0]["text"] == "Loading b: 50%"
        engine = loader.models["b"].engine
        engine.pause_after, early = 0, pool.submit(ask, client, "b")
        eventually(lambda: host.waiting)
        loader.gate.set()
        eventually(lambda: engine.requests)
        assert said() == (200, "ok", "running")
        engine.state = "stalled"
        assert said() == (503, "stalled", "stalled")
        engine.gate.set()
        assert early.result() == "I am b."
        eventually(lambda: host.state == "unloaded")
        assert said() == (200, "ok", "unloaded")
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 100_000 and loader.loaded == ["b"]
        assert ask(client, "") == "I am b." and loader.loaded == ["b", "b"]


def test_a_prompt_that_is_being_read_shows_in_the_status_and_the_log(loader, pool, caplog, monkeypatch):
    monkeypatch.setattr(activity, "LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "strata"), hosting(loader) as (_, client):
        reply, gate = hold(loader, "b", pool, client)
        size = len(loader.models["b"].engine.requests[0].prompt)
        line = f"Reading the prompt: {size // 2}/{size} tokens"
        eventually(lambda: line in client.get("/_strata/status").text and line in caplog.text)
        gate.set()
        reply.result()
        assert client.get("/_strata/status").json()["tasks"] == []


def test_the_rate_leaves_out_cached_tokens_and_the_time_left_counts_down(monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now}))
    task = TaskProgress.reading(20_000, 4000)
    assert task.describe() == "Reading the prompt: 4,000/20,000 tokens"
    now = 10
    task.update(6000)
    now = 15
    assert task.describe() == "Reading the prompt: 6,000/20,000 tokens, 200 tok/s, 1 min 5 s left"
    now = 100
    assert task.describe() == "Reading the prompt: 6,000/20,000 tokens, 200 tok/s"
