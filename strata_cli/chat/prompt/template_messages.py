"""Puts a conversation in the form that a template takes, making up for whatever the template can't show."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import MAX_NESTING, Json, nesting, parse_json
from strata_cli.base.pictures import Picture
from strata_cli.chat.conversation import Message, Tool, ToolCall
from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.values import dump
from strata_cli.chat.prompt.escaping import Escaper
from strata_cli.chat.prompt.pairing import paired
from strata_cli.chat.prompt.plain_schemas import hides_parameters, plain_schema
from strata_cli.chat.prompt.template import REASONING_KEYS, Template

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

# It changes with every request, and would void the prefix cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


def _without_billing_header(parts: Sequence[str | Picture]) -> Iterator[str | Picture]:
    for part in parts:
        if isinstance(part, Picture) or not _BILLING_HEADER.search(part):
            yield part
        elif rest := _BILLING_HEADER.sub("", part):
            yield rest


def _arguments(call: ToolCall) -> Json:
    """Templates want an object, and clients replay whatever a model once wrote."""
    parsed = parse_json(call.arguments.strip() or "{}")
    return parsed if isinstance(parsed, dict) and nesting(parsed) <= MAX_NESTING else {"arguments": call.arguments}


def _assistant(content: str, reasoning: str, calls: Sequence[Json] = ()) -> Json:
    entry: Json = {"role": "assistant", "content": content, "reasoning_content": ""}
    entry |= dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)
    return entry | ({"tool_calls": list(calls)} if calls else {})


def _result_as_text(content: str) -> Json:
    return {"role": "user", "content": f"{RESULT_OPEN}\n{content}\n{RESULT_CLOSE}", "joins": True}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_speaker(name: str, content: str) -> str:
    """Puts the speaker's name in the text, for a message that has no field for it."""
    return f"{name}: {content}" if name else content


def _one_call_at_a_time(messages: list[Json]) -> Iterator[Json]:
    later_calls: list[Json] = []
    for message in messages:
        if "tool_calls" in message:
            first, *later_calls = message["tool_calls"]
            yield message | {"tool_calls": [first]}
            continue
        yield message
        if message["role"] == "tool" and later_calls:
            yield _assistant("", "", [later_calls.pop(0)])


class MessageWriter:
    def __init__(self, template: Template, format_: Format, escaper: Escaper) -> None:
        self._template, self._format, self._escaper = template, format_, escaper

    @cached_property
    def _takes_name_with_calls(self) -> bool:
        """Inkling's template reads an assistant's name as its tool's, and refuses any other."""
        call = {"id": "call00000", "type": "function", "function": {"name": "tool", "arguments": {}}}
        result = {"role": "tool", "content": "result", "tool_call_id": "call00000", "name": "tool"}
        try:
            self._template.render(
                [{"role": "user", "content": "question"}, _assistant("", "", [call]) | {"name": "agent"}, result], {}
            )
        except RequestError:
            return False
        return True

    def _content(self, message: Message, pictures: Sequence[Picture]) -> str:
        parts = list(_without_billing_header(message.parts) if message.role == "system" else message.parts)
        content = ""
        for before, part in zip([None, *parts], parts, strict=False):
            if isinstance(part, str):
                content += ("\n" if isinstance(before, str) else "") + self._escaper.guard(part)
            else:
                content += self._escaper.picture(next(n for n, picture in enumerate(pictures) if picture is part))
        return content

    def _guarded(self, messages: Sequence[Message]) -> Iterator[Json]:
        guard, names = self._escaper.guard, dict[str, str]()
        pictures = [part for message in messages for part in message.parts if isinstance(part, Picture)]
        for message in paired(messages, self._format.calls.call_id):
            content, name = self._content(message, pictures), guard(message.name)
            speaker = {"name": name} if name else {}
            if message.role == "assistant":
                names = {call.id: call.name for call in message.calls}
                functions = [(call.id, {"name": call.name, "arguments": _arguments(call)}) for call in message.calls]
                calls = guard([{"id": id_, "type": "function", "function": function} for id_, function in functions])
                yield _assistant(content, guard(message.reasoning), calls) | speaker
            elif message.role == "tool" and message.call_id:
                identity = guard({"tool_call_id": message.call_id, "name": names[message.call_id]})
                yield {"role": "tool", "content": content, **identity}
            elif message.role == "tool":
                yield _result_as_text(_with_speaker(name, content))
            elif message.role == "user" or content.strip("\n"):
                yield {"role": message.role, "content": content, **speaker}

    def _with_user(self, messages: list[Json]) -> list[Json]:
        """Many templates insist that a user speaks first. An agent's history, once summarized, may have no user."""
        roles = ["tool" if "joins" in message else message["role"] for message in messages]
        first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        allowed = self._template.takes_assistant_first if "user" in roles else self._template.takes_no_user
        if allowed or roles[first : first + 1] == ["user"]:
            return messages
        return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]

    def _as_shown(self, message: Json) -> Json:
        template, native = self._template, self._format.native
        if message["role"] == "tool" and not (native and template.shows_results):
            return _result_as_text(message["content"])
        if message["role"] != "assistant":
            return message
        content, reasoning, calls = message["content"], message["reasoning_content"], message.get("tool_calls")
        speaker = {"name": message["name"]} if "name" in message else {}
        if calls and not (native and template.shows_calls):
            written = self._format.calls.write([call["function"] for call in calls])
            return _assistant("\n".join(filter(None, (content, written))), reasoning) | speaker
        if calls and speaker and not self._takes_name_with_calls:
            speaker = {}
        if calls and not template.takes_text_with_calls:
            content, reasoning = "", _joined(reasoning, content)
        elif not (content or calls or template.takes_empty_answer):
            content = " "
        return _assistant(content, reasoning, calls or ()) | speaker

    def _joins(self, earlier: Json, message: Json) -> bool:
        if earlier["role"] == "tool":
            return message["role"] == "user" and not self._template.takes_user_after_result
        must_alternate = not self._template.takes_repeated_roles and "tool_calls" not in earlier
        must = must_alternate or earlier.get("joins", False) or message["role"] == "system"
        return earlier["role"] == message["role"] and must

    def _with_allowed_roles(self, messages: list[Json]) -> list[Json]:
        """A system message that can't stand where it is joins the next user turn: moving it up would void the cache."""
        template, written = self._template, list[Json]()
        for given in messages:
            leading = all(earlier["role"] == "system" for earlier in written[-1:]) and len(written) <= 1
            refused = given["role"] == "system" and not (
                template.takes_system if leading else template.takes_late_system
            )
            message: Json = given | {"role": "user", "joins": True} if refused else given
            if written and self._joins(written[-1], message):
                kept = message if "tool_calls" in message else written[-1]
                texts = [
                    _with_speaker("" if each.get("name") == kept.get("name") else each.get("name", ""), each["content"])
                    for each in (written[-1], message)
                ]
                content = _joined(*texts)
                written[-1] = kept | {"content": content, "joins": message.get("joins", False)}
            else:
                written.append(message)
        return [{key: value for key, value in message.items() if key != "joins"} for message in written]

    def _with_tools_described(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        example = self._format.calls.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
        listing = "\n".join(dump(tool["function"]) for tool in tools)
        text = f"You can call these tools:\n{listing}\n\nTo call one, write this and then stop:\n{example}"
        if messages and messages[0]["role"] == "system":
            return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def _listed(self, tools: Sequence[Tool], schemas: Sequence[Json]) -> list[Json]:
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": schema}
            for tool, schema in zip(tools, schemas, strict=True)
        ]
        return [{"type": "function", "function": self._escaper.guard(function)} for function in functions]

    def write(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Iterator[tuple[list[Json], list[Json]]]:
        """Yields messages and tools for the template, and then plainer forms to try if it fails on those."""
        template, written = self._template, self._with_user(list(self._guarded(messages)))
        if self._format.native and template.shows_calls and not template.shows_parallel_calls:
            written = list(_one_call_at_a_time(written))
        written, given = [self._as_shown(message) for message in written], [tool.parameters for tool in tools]
        if tools and self._format.native and template.shows_tools:
            allowed, verbatim = self._with_allowed_roles(written), template.shows_definitions
            yield (
                allowed,
                self._listed(tools, [s if verbatim or not hides_parameters(s) else plain_schema(s) for s in given]),
            )
            yield allowed, self._listed(tools, [plain_schema(schema) for schema in given])
        described = self._with_tools_described(written, self._listed(tools, given)) if tools else written
        yield self._with_allowed_roles(described), []
