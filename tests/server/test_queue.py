"""No request holds up the rest: the bounds on the queue and on a body, and the work that is done before the engine."""

import asyncio
import base64
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from strata_cli.base.cancellation import stop_if_cancelled
from strata_cli.base.errors import ContextOverflowError
from strata_cli.base.pictures import MAX_PICTURE_BYTES, MAX_PICTURES
from strata_cli.clients.registry import RunningServer
from strata_cli.engine.types.events import Finish, FinishReason, Text
from strata_cli.server import guards, request_queue
from strata_cli.server.apis import own_turns
from strata_cli.server.errors import ApiError
from strata_cli.server.exchange import Exchange
from strata_cli.server.request_queue import OpenRequest, RequestQueue
from strata_cli.tui.monitor import MonitorApp
from tests.support.bodies import picture_part, png
from tests.support.program import eventually
from tests.support.scripted import ScriptedModel, scripted_server

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture
def model():
    return ScriptedModel("Hi")


def connect(client):
    return http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)


def send(client, prompt):
    """Returns the connection, with the reply still to be read."""
    link = connect(client)
    link.request("POST", COMPLETIONS, json.dumps({"prompt": prompt}))
    return link


def status_of(link):
    with closing(link):
        return link.getresponse().status


def stages(client):
    return [request["stage"] for request in client.get("/_strata/status").json()["open"]]


def test_two_hundred_requests_at_once_all_wait_their_turn_and_leave_nothing_behind(model):
    model.engine.pause_after = 0
    with scripted_server(model) as client:
        links = [send(client, f"Question {number}") for number in range(200)]
        eventually(lambda: len(model.engine.requests) == 200)
        assert "strata_requests_open 200.0" in client.get("/metrics").text
        model.engine.gate.set()
        assert list(map(status_of, links)) == [200] * 200
        eventually(lambda: "strata_queue_estimated_bytes 0.0" in client.get("/metrics").text)


def test_the_largest_request_always_fits_and_large_ones_leave_room_for_small_ones():
    def held(body_bytes, most):
        for count in range(most):
            try:
                queue.hold(OpenRequest("chat", "", body_bytes=body_bytes, sequences=1))
            except ApiError as error:
                assert error.status == 429
                return count
        return most

    queue = RequestQueue(None)
    assert held(guards.MAX_BODY_BYTES, 2) == 1
    assert 0 < held(10**7, 100) < 100
    assert 2000 < held(1000, 10_000) < 10_000


@pytest.mark.parametrize("bound", ["memory", "--queue"])
def test_a_request_with_no_room_is_refused_before_it_is_prepared(model, monkeypatch, bound):
    model.engine.pause_after, large = 0, "a" * 50_000
    if bound == "memory":
        monkeypatch.setattr(request_queue, "SMALL_REQUEST_BYTES", 150_000)
        monkeypatch.setattr(request_queue, "LARGE_REQUESTS_LIMIT", 0)
    with scripted_server(model, queue=0 if bound == "--queue" else None) as client:
        first = send(client, large)
        eventually(lambda: model.engine.requests)
        assert status_of(send(client, large * 100)) == 429 and len(model.engine.prompts) == 1
        model.engine.gate.set()
        assert status_of(first) == 200
        eventually(lambda: not stages(client))
        assert status_of(send(client, large)) == 200


def test_a_short_request_overtakes_huge_ones_and_their_work_stops_when_their_clients_leave(model):
    tokenize, begun, stopped = model.engine.tokenize, [], []

    def slow_for_long_text(parts, add_bos):
        if len(parts[0]) < 100:
            return tokenize(parts)
        begun.append(1)
        try:
            while not threading.Event().wait(0.01):
                stop_if_cancelled()
        finally:
            stopped.append(1)

    model.engine.tokenize = slow_for_long_text
    with scripted_server(model) as client:
        links = [send(client, "a" * 300_000) for _ in range(48)]
        eventually(lambda: begun and len(stages(client)) == 48)
        assert status_of(send(client, "Short")) == 200 and not stopped
        for link in reversed(links):
            link.close()
        eventually(lambda: not stages(client) and len(stopped) == len(begun))
    assert len(model.engine.requests) == 1


@pytest.mark.parametrize("streamed", [True, False])
def test_other_tasks_run_while_a_backlog_is_written_out(streamed):
    async def count_turns():
        job = SimpleNamespace(numbers=[0], events=asyncio.Queue())
        for event in [*[Text("a")] * 500, Finish(FinishReason.END_OF_TURN)]:
            job.events.put_nowait((0, [event]))

        async def discard(_):
            pass

        writer = own_turns._Writer()
        exchange = Exchange(SimpleNamespace(cancel=lambda _: None), job, writer, streamed=streamed)
        writing, turns = asyncio.create_task(exchange({"type": "http"}, asyncio.Event().wait, discard)), 0
        while not writing.done():
            turns += 1
            await asyncio.sleep(0)
        writing.result()
        return turns

    assert asyncio.run(count_turns()) >= 500


def test_an_overflow_that_only_the_restarted_engine_finds_is_worded_as_any_other(model):
    def submit(requests, sink):
        raise ContextOverflowError(600, 512)

    model.engine.submit = submit
    with scripted_server(model) as client:
        assert client.post(COMPLETIONS, json={"prompt": "a"}).json()["error"]["n_ctx"] == 512
        streamed = client.post("/v1/responses", json={"input": "a", "stream": True})
        assert streamed.status_code == 200 and "context_length_exceeded" in streamed.text


def test_a_body_has_room_for_every_picture_at_its_largest():
    assert guards.MAX_BODY_BYTES >= guards.MAX_TEXT_BYTES + MAX_PICTURES * MAX_PICTURE_BYTES * 4 / 3


def test_pictures_do_not_count_against_the_limit_on_text(model, monkeypatch):
    monkeypatch.setattr(guards, "MAX_TEXT_BYTES", 20_000)
    photo = base64.b64encode(png("red") + bytes(10_000)).decode()
    with scripted_server(model) as client:
        for api, path in (("chat", CHAT), ("messages", "/v1/messages"), ("responses", "/v1/responses")):
            for text, status in (("Look", 200), ("a" * 20_000, 413)):
                history = [
                    {"role": "user", "content": [picture_part(api, photo)] * MAX_PICTURES},
                    {"role": "user", "content": text},
                ]
                body = {"input" if api == "responses" else "messages": history}
                assert client.post(path, json=body).status_code == status
        assert [len(request.pictures) for request in model.engine.requests] == [MAX_PICTURES] * 3
        assert status_of(send(client, "a" * 20_000)) == 413


def test_the_monitor_lists_requests_that_run_wait_and_were_refused_and_none_of_their_text(model):
    async def screen(url):
        app = MonitorApp(RunningServer(0, url, "scripted", 0, 0, False, None, None))
        async with asyncio.timeout(60), app.run_test(size=(100, 40)) as pilot:
            while "refused" not in (shown := app.export_screenshot()):
                await pilot.pause(0.05)
        return shown.replace("&#160;", " ")

    with scripted_server(model, queue=1) as client, ThreadPoolExecutor() as pool:
        assert status_of(send(client, "Secret")) == 200
        model.engine.pause_after = 0
        running = pool.submit(client.post, COMPLETIONS, json={"prompt": "Secret", "model": "Secret"})
        eventually(lambda: stages(client) == ["running"])
        model.engine.submit = lambda requests, sink: [99]  # as when it has no free slot
        with closing(send(client, "Secret")):
            eventually(lambda: stages(client) == ["running", "queued"])
            assert (status_of(send(client, "Secret")), client.get("/Secret").status_code) == (429, 404)
            shown = asyncio.run(screen(str(client.base_url)))
        model.engine.gate.set()
        running.result()
    expected = ("running", "queued", "refused 429", "end_of_turn", "scripted", "2 open")
    assert [words for words in expected if words not in shown] == [] and "Secret" not in shown
