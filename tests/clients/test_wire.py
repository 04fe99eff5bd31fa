import json
import math
import os
from dataclasses import replace

import pytest

from strata_cli.base.errors import ContextOverflowError
from strata_cli.base.expert_use import ExpertUse
from strata_cli.base.pictures import Picture
from strata_cli.base.progress import Reporter
from strata_cli.base.sampling import Sampling
from strata_cli.chat.collected_reply import CollectedReply
from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn
from strata_cli.clients.registry import RunningServer
from strata_cli.clients.remote import _RemoteReply
from strata_cli.clients.wire import TURN_ROUTE, dump_event, dump_turn, load_event
from strata_cli.engine.types import events
from strata_cli.engine.types.request import CacheScope
from strata_cli.server.apis.own_turns import Body
from strata_cli.server.guards import parse_body
from tests.support.scripted import ScriptedModel, scripted_server

ASKED = Turn(messages=[Message("user", ["What time is it?"])], tools=[Tool("now")])


def remote_reply(client, turn):
    server = RunningServer(os.getpid(), str(client.base_url), "scripted", 1000, 1, False, None, "")
    with _RemoteReply(server, turn, Reporter()) as reply:
        return CollectedReply().add(reply)


def test_a_turn_reaches_the_server_whole():
    turn = replace(
        ASKED,
        messages=[
            Message("user", [Picture(bytes(range(256))), "half an emoji: \ud83d"]),
            Message("assistant", [], "hmm", [ToolCall("now", "{}", "a")]),
            Message("tool", ["noon"], call_id="a"),
        ],
        allowed_tools=frozenset(["now"]),
        stops=["\n"],
        sampling=Sampling(seed=3, logit_bias={5: -math.inf}),
        cache_scope=CacheScope(chat="c", on_disk=False),
    )
    got = parse_body(dump_turn("m", turn), Body).turn
    assert list(got.messages[0].parts) == [Picture(bytes(range(256))), "half an emoji: \ufffd"]
    assert (got.messages[1].reasoning, list(got.messages[1].calls)) == ("hmm", [ToolCall("now", "{}", "a")])
    assert got.messages[2].call_id == "a"
    for name in ("tools", "allowed_tools", "stops", "sampling", "cache_scope"):
        assert getattr(got, name) == getattr(turn, name)


@pytest.mark.parametrize(
    "event",
    [
        events.Reasoning("a"),
        events.Text("a"),
        events.CallEnd(),
        events.Score(b"\xff", -1.5, (events.Candidate(b"\x00", -2),)),
        events.Finish(events.FinishReason.STOP_STRING, "\n", experts=ExpertUse(None, 3), reuse=events.Reuse(None, 4)),
    ],
)
def test_an_event_comes_back_whole(event):
    assert load_event(json.loads(json.dumps(dump_event(event)))) == event


def test_a_chat_through_a_server_gets_calls_and_typed_refusals():
    model = ScriptedModel('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')
    with scripted_server(model) as client:
        reply = remote_reply(client, ASKED)
        assert [(call.name, call.whole) for call in reply.calls] == [("now", True)]
        assert reply.finish.reason is events.FinishReason.TOOL_CALLS
        model.engine.info.plan.context = 20
        with pytest.raises(ContextOverflowError) as refusal:
            remote_reply(client, ASKED)
        assert refusal.value.limit == 20 < refusal.value.tokens
        assert client.post(TURN_ROUTE, json={"model": "", "turn": {"messages": [1]}}).status_code == 400
