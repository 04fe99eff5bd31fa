from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn
from strata_cli.chat.prompt.tool_names import with_writable_names
from tests.support.engines import run
from tests.support.scripted import ScriptedModel


def test_a_name_that_no_format_can_write_is_called_by_a_stand_in_and_reported_as_given():
    tools = [Tool("get weather (v2)"), Tool("get weather [v2]"), Tool("plain")]
    earlier = [Message("assistant", calls=[ToolCall(tools[1].name, "{}", "1")]), Message("tool", ["Fine"], call_id="1")]
    turn = Turn(messages=[Message("user", ["Hi"]), *earlier], tools=tools, named_tool=tools[1].name)
    first, second, third = (tool.name for tool in with_writable_names(turn).tools)
    assert first != second and second.startswith("get_weather_v2_") and third == "plain"
    model = ScriptedModel(f'<tool_call>\n{{"name": "{second}", "arguments": {{}}}}\n</tool_call>')
    reply = run(model, model.prepare(turn))
    assert [(call.name, call.whole) for call in reply.calls] == [("get weather [v2]", True)]
    assert "[v2]" not in model.engine.prompts[-1]
