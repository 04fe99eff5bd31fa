"""Encoders share what the chat model's plan leaves, and take only each other's place."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.engine.encoder import client as encoder_client
from strata_cli.planning.layout import DISK, GIB, Part
from strata_cli.planning.machine import Machine
from strata_cli.planning.plan import make_plan
from strata_cli.server import encoders
from tests.support.engines import spec_of


@pytest.fixture
def pool(monkeypatch):
    """A pack needs as many GiB as its name has letters, and there is room for three. No process is ever started."""

    def spec(pack, role, *_, **__):
        return SimpleNamespace(name=pack.name, role=role, memory_bytes=len(pack.name) * GIB, has_changed=lambda: False)

    monkeypatch.setattr(encoders, "encoder_spec", spec)
    return encoders.Encoders(ServerOptions(), EngineOptions(), lambda: 3 * GIB, lambda: False)


async def use(pool, name, events, until=None):
    async with pool.using(SimpleNamespace(name=name, manifest=name), "embedding") as client:
        events.append(f"{name} in")
        await (until.wait() if until else asyncio.sleep(0))
        events.append(f"{name} out")
    return client


def test_one_that_can_never_fit_is_refused_with_the_flag(pool):
    with pytest.raises(RequestError, match=r"--encoder-gib 4\."):
        asyncio.run(use(pool, "abcd", []))


def test_one_waits_for_the_room_of_another_that_is_in_use(pool):
    async def play():
        events, release = [], asyncio.Event()
        first = asyncio.create_task(use(pool, "aa", events, release))
        while not events:
            await asyncio.sleep(0.01)
        small = await use(pool, "c", events)
        assert await use(pool, "c", []) is small
        second = asyncio.create_task(use(pool, "bb", events))
        await asyncio.sleep(0.1)
        release.set()
        await asyncio.gather(first, second)
        return events

    assert asyncio.run(play()) == ["aa in", "c in", "c out", "aa out", "bb in", "bb out"]


def test_one_that_waits_takes_the_room_of_whichever_is_done_first(pool):
    async def play():
        events, releases, tasks = [], {name: asyncio.Event() for name in ("aa", "b")}, []
        for name in ("aa", "b"):
            tasks.append(asyncio.create_task(use(pool, name, events, releases[name])))
            while f"{name} in" not in events:
                await asyncio.sleep(0.01)
        waiting = asyncio.create_task(use(pool, "c", events))
        await asyncio.sleep(0.1)
        releases["b"].set()
        await asyncio.wait_for(waiting, 30)
        releases["aa"].set()
        await asyncio.gather(*tasks)
        return events

    assert asyncio.run(play()) == ["aa in", "b in", "b out", "c in", "c out", "aa out"]


def test_a_load_that_nobody_waits_for_ends_without_a_traceback(monkeypatch, caplog):
    loading = Future()
    loading.set_running_or_notify_cancel()
    connection = SimpleNamespace(start_asking=lambda _: loading, death=None)
    monkeypatch.setattr(encoder_client, "Connection", lambda *_, **__: connection)

    async def play():
        spec = SimpleNamespace(has_changed=lambda: False, on_gpu=False, options=EngineOptions())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(encoder_client.EncoderClient(spec, lambda: False).start(), 0.01)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        loading.set_exception(EngineError("it was unloaded"))
        await asyncio.sleep(0.01)

    asyncio.run(play())
    assert not caplog.records


def test_the_plan_sets_their_ram_aside_but_never_fails_for_it(tiny):
    shape, options = spec_of(tiny).shape, EngineOptions(max_context=512)
    roomy = make_plan(replace(shape, encoder_bytes=GIB), Machine(8 * GIB, 2), options)
    assert roomy.size(Part.ENCODERS) == GIB and not roomy.size(Part.EXPERTS, DISK)
    tight = make_plan(replace(shape, encoder_bytes=2 * GIB), Machine(2 * GIB, 2), options)
    assert 0 < tight.size(Part.ENCODERS) < 2 * GIB and tight.spare_ram >= 0
