"""LFM2: a list of calls in Python's notation."""

from strata_cli.base.json_values import Json
from strata_cli.chat.conversation import Tool
from strata_cli.chat.markup.format import Arguments, Calls, Format, OpenCall
from strata_cli.chat.markup.layout import escape
from strata_cli.chat.markup.rules import Rules, either, members_of, pattern, separated, takes_any_members
from strata_cli.chat.markup.scanner import Step
from strata_cli.chat.markup.values import dump, loose_members, read_container, sign, write_key
from strata_cli.grammar.schemas import alternatives


class _Keywords(Arguments):
    def beginnings(self) -> tuple[str, ...]:
        return ("",)

    def read(self, call: OpenCall) -> Step[bool]:
        return (yield from read_container(call.scanner, call.emit, ")"))

    def write(self, arguments: Json) -> str:
        return ", ".join(f"{write_key(key)}={dump(value)}" for key, value in arguments.items()) + ")"

    def exact(self, rules: Rules, tool: Tool, calls: Calls) -> str:
        def branch(flat: Json) -> str:
            members = [
                (rules.add(f"{pattern(escape(write_key(key) + '='))} {rules.json(schema, tool)}"), required)
                for key, schema, required in members_of(flat)
            ]
            return f'{separated(members, "/, ?/")} ")"'

        branches = alternatives(tool.parameters, tool.parameters)
        return either(self.loose(rules, calls) if takes_any_members(flat) else branch(flat) for flat in branches)

    def loose(self, rules: Rules, calls: Calls) -> str:
        return f"{loose_members(rules)} {sign(')')}"


_CALLS = Calls(
    openers=("<|tool_call_start|>·[·",),
    weak_openers=("<|tool_call_start|>·",),
    heads=("{name}(",),
    arguments=_Keywords(),
    closer="]<|tool_call_end|>",
    remnants=("]", "<|tool_call_end|>"),
    between=", ",
    listed=True,
)
LFM = Format(name="LFM2", calls=_CALLS, signs=("List of tools: ",))
