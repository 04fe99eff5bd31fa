"""Asks a scripted model through any API's adapter, with no server between."""

import base64
import json
from types import SimpleNamespace

from tests.support.bodies import APIS, answer, png
from tests.support.scripted import ScriptedModel
from tests.support.tiny import CHATML

CHAT, COMPLETIONS, MESSAGES, RESPONSES = APIS
TALKING = (CHAT, MESSAGES, RESPONSES)
HELLO = [{"role": "user", "content": "Hello"}]
HUE = {"type": "object", "properties": {"hue": {"enum": ["teal"]}}, "required": ["hue"]}
PDF = base64.b64encode(b"%PDF-1.4").decode()
RED = base64.b64encode(png("red")).decode()


def ask(api, history=HELLO, says="Hi", sees=True, template=CHATML, **fields):
    model = ScriptedModel(says, template=template)
    model.engine.info.sees_pictures = sees
    given = {COMPLETIONS: {"prompt": "Hello"}, RESPONSES: {"input": history}}.get(api, {"messages": history})
    reply, events = answer(model, api, json.dumps(given | fields).encode())
    return SimpleNamespace(
        reply=reply, events=events, prompt=model.engine.prompts[-1], request=model.engine.requests[-1]
    )


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tool(api, name, **extra):
    if api == MESSAGES:
        return {"name": name, "description": f"About {name}", "input_schema": HUE, **extra}
    fields = {"name": name, "description": f"About {name}", "parameters": HUE, **extra}
    return {"type": "function", **({"function": fields} if api == CHAT else fields)}


def step(api, result, name="find"):
    if api == MESSAGES:
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": name, "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ]
    if api == RESPONSES:
        return [
            {"type": "function_call", "call_id": "c", "name": name, "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ]
    made = {"id": "c", "function": {"name": name, "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": "c", "content": result}]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]
