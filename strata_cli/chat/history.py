"""Puts a conversation in the form that a template takes, making up for whatever the template can't show."""

import json
from collections.abc import Sequence
from itertools import count
from typing import Any

from strata_cli.chat.conversation import MAX_NESTING, Json, Message, Tool, ToolCall, nesting
from strata_cli.chat.escaping import Escaper
from strata_cli.chat.families import CALL_CLOSE, CALL_OPEN, RESULT_CLOSE, RESULT_OPEN, CallSyntax, Family
from strata_cli.chat.formats.scanner import parse_json
from strata_cli.chat.template import Template

_BILLING_HEADER = "x-anthropic-billing-header:"  # it changes with every request, and would void the prefix cache


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_billing_header(part: object) -> bool:
    return isinstance(part, str) and part.startswith(_BILLING_HEADER)


def _arguments(call: ToolCall) -> Json:
    """Templates want an object, and clients replay whatever a model once wrote."""
    parsed = parse_json(call.arguments.strip() or "{}")
    return parsed if isinstance(parsed, dict) and nesting(parsed) <= MAX_NESTING else {"arguments": call.arguments}


def write_calls(family: Family, calls: Sequence[Json]) -> str:
    """Each call is {"name": …, "arguments": {…}}."""
    if family.syntax is CallSyntax.JSON_LIST:
        return family.call_openers[0] + _dump(list(calls))

    def xml(call: Json) -> str:
        values = {key: value if isinstance(value, str) else _dump(value) for key, value in call["arguments"].items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<function={call['name']}>\n{parameters}</function>"

    write = xml if family.syntax is CallSyntax.XML else _dump
    return "\n".join(f"{CALL_OPEN}\n{write(call)}\n{CALL_CLOSE}" for call in calls)


class HistoryWriter:
    def __init__(self, template: Template, family: Family, escaper: Escaper) -> None:
        self._template, self._family, self._escaper = template, family, escaper

    def _guarded(self, messages: Sequence[Message]) -> list[Json]:
        guard, pictures, written = self._escaper.guard, count(), []
        names: dict[str, str] = {}
        for message in messages:
            parts = [p for p in message.parts if not (message.role == "system" and _is_billing_header(p))]
            if message.role == "system" and not any(parts):
                continue
            content = ""
            for before, part in zip([None, *parts], parts, strict=False):
                if isinstance(part, str):
                    content += ("\n" if isinstance(before, str) else "") + guard(part)
                else:
                    content += self._escaper.picture(next(pictures))
            entry: Json = {"role": message.role, "content": content}
            if message.role == "assistant":
                entry["reasoning_content"] = guard(message.reasoning)
            if message.reasoning:
                entry["thinking"] = entry["reasoning_content"] = guard(message.reasoning)
            if message.calls:
                names |= {call.id: call.name for call in message.calls}
                functions = [(call.id, {"name": call.name, "arguments": _arguments(call)}) for call in message.calls]
                entry["tool_calls"] = guard([{"id": id_, "type": "function", "function": f} for id_, f in functions])
            if message.role == "tool" and not names:  # its call was summarized away
                entry = {"role": "user", "content": f"{RESULT_OPEN}\n{content}\n{RESULT_CLOSE}", "joins": True}
            elif message.role == "tool":
                entry |= guard({"tool_call_id": message.call_id, "name": names.get(message.call_id, "tool")})
            written.append(entry)
        return written

    def _with_tools_described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        example = write_calls(self._family, [{"name": "tool_name", "arguments": {"parameter": "value"}}])
        listing = "\n".join(_dump(tool["function"]) for tool in tools)
        text = f"You can call these tools:\n{listing}\n\nTo call one, write this and then stop:\n{example}"
        if messages and messages[0]["role"] == "system":
            return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def _as_text(self, message: Json) -> Json:
        native = self._family.trained_on_template
        if "tool_calls" in message and not (native and self._template.shows_calls):
            calls = write_calls(self._family, [call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, (message["content"], calls)))
        if message["role"] == "tool" and not (native and self._template.shows_results):
            return {"role": "user", "content": f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}", "joins": True}
        return message

    def _one_call_at_a_time(self, messages: list[Json]) -> list[Json]:
        """Harmony's template shows only a message's first call, and refuses both thinking and text beside it."""
        written, placed = [], set()
        results = {message["tool_call_id"]: message for message in messages if message["role"] == "tool"}
        for message in messages:
            thinking = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
            for call in message.get("tool_calls", ()):
                written.append({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]})
                thinking = ""
                if call["id"] and (result := results.get(call["id"])) and id(result) not in placed:
                    placed.add(id(result))
                    written.append(result)
            if "tool_calls" not in message and id(message) not in placed:
                written.append(message)
        return written

    def _with_allowed_roles(self, messages: list[Json]) -> list[Json]:
        """A system message that can't stand where it is joins the next user turn: moving it up would void the cache."""
        template, written = self._template, list[Json]()
        joins = False
        for message in messages:
            leading = all(earlier["role"] == "system" for earlier in written[-1:]) and len(written) <= 1
            if message["role"] == "system" and not (template.takes_system if leading else template.takes_late_system):
                message |= {"role": "user", "joins": True}
            was_joining, joins = joins, message.pop("joins", False)
            repeats = bool(written) and written[-1]["role"] == message["role"]
            alternates = not template.takes_repeated_roles and message["role"] != "tool" and "tool_calls" not in message
            if repeats and (was_joining or alternates or message["role"] == "system"):
                written[-1]["content"] += "\n\n" + message["content"]
            else:
                written.append(message)
        return written

    def _with_user(self, messages: list[Json]) -> list[Json]:
        """Many templates insist that a user speaks first. An agent's history, once summarized, may have no user."""
        roles = ["tool" if "joins" in message else message["role"] for message in messages]
        first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        allowed = self._template.takes_assistant_first if "user" in roles else self._template.takes_no_user
        if allowed or roles[first : first + 1] == ["user"]:
            return messages
        return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]

    def write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """The messages, and the tools that are left for the template to show."""
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
        offered = self._escaper.guard([{"type": "function", "function": function} for function in functions])
        written = self._with_user(self._guarded(messages))
        if offered and not (self._family.trained_on_template and self._template.shows_tools):
            written, offered = self._with_tools_described(written, offered), []
        if self._family.syntax is CallSyntax.HARMONY:
            written = self._one_call_at_a_time(written)
        return self._with_allowed_roles([self._as_text(message) for message in written]), offered
