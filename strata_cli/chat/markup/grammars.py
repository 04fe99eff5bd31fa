"""The two grammars of a turn: one for a whole reply that must be calls or fit a schema, and one for a single call."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from strata_cli.base.errors import RequestError
from strata_cli.chat.conversation import Tool, Turn
from strata_cli.chat.markup.format import Calls, Format
from strata_cli.chat.markup.json_arguments import MemberArguments, name_behind_rule
from strata_cli.chat.markup.layout import layout
from strata_cli.chat.markup.rules import ANYTHING, Rules, either, pattern
from strata_cli.grammar.checks import problem_of
from strata_cli.grammar.schema_rules import json_rule

_LINE_BREAKS = r"/\n{1,4}/?"
_Writer = Callable[[Rules, Sequence[Tool]], str]  # takes the tools whose schemas are to be enforced


def _checked(write: _Writer, enforced: Sequence[Tool]) -> str:
    """Compiled here first, so that the engine gets no grammar that fails or is slow to compile."""
    rules = Rules()
    grammar = rules.grammar(write(rules, enforced))
    if problem := problem_of(grammar):
        raise RequestError(f"The tools or the schema can't be enforced: {problem}. Send fewer or simpler ones.")
    return grammar


def _as_far_as_possible(write: _Writer, wanted: Sequence[Tool], needed: Sequence[Tool]) -> str:
    try:
        return _checked(write, wanted)
    except RequestError:
        if len(wanted) == len(needed):
            raise
        return _checked(write, needed)


def _exact_arguments(rules: Rules, tool: Tool, calls: Calls) -> str:
    if tool.strict:
        json_rule(tool.parameters, f"The schema of {tool.name}", strict=True)  # refuses what it would as JSON
    return rules.add(calls.arguments.exact(rules, tool, calls))


def _forced_calls(rules: Rules, calls: Calls, turn: Turn, enforced: Sequence[Tool]) -> str:
    tools = turn.callable_tools
    if not calls.opener and isinstance(calls.arguments, MemberArguments) and not turn.forces_call:
        # A bare call begins like a JSON answer, and the lexer can follow both only if both are JSON rules.
        return either(calls.arguments.whole_call(rules, tool) for tool in tools)
    bodies = {tool.name: _exact_arguments(rules, tool, calls) for tool in enforced}
    loose = rules.add(calls.arguments.loose(rules, calls)) if len(enforced) < len(tools) else ""
    names: dict[str, list[str]] = {}  # by the rule for their arguments
    for tool in tools:
        names.setdefault(bodies.get(tool.name, loose), []).append(tool.name)
    tail, closer = (pattern(layout(text).exact()) for text in (calls.tail, calls.closer))

    def call(lead: str) -> str:
        """The lead is one lexeme with the head: the lexer never backs up, and a closer may begin as the lead does."""
        head = layout(lead + calls.heads[0])
        heads = {body: [head.exact(name=name, recipient=name) for name in some] for body, some in names.items()}
        choices = (f"{pattern(*expressions)} {body}" for body, expressions in heads.items())
        return f"{rules.add(either(choices))} {tail} {'' if calls.listed else closer}"

    several = calls.parallel and turn.parallel_calls and turn.named_tool is None
    more = f"({call(calls.between + ('' if calls.listed else calls.opener))})*" if several else ""
    # Some models end their last call with the line break that would also come before another.
    line_breaks = _LINE_BREAKS if several else ""
    ending = closer if calls.listed else line_breaks
    return f"{call(calls.opener)} {more} {ending}"


def _answer(rules: Rules, format_: Format, turn: Turn) -> str:
    body = json_rule(turn.schema, "The response's schema", strict=True) if turn.grammar is None else ""
    rules.define("answer", body or f"%lark {{\n{turn.grammar}\n}}")
    return f"{pattern(layout(format_.answer).exact())} answer"


def reply_grammar(format_: Format, turn: Turn, *, after_thinking: bool) -> str:
    """Allows calls of the turn's tools and, unless a call is forced, an answer that fits its schema or grammar."""

    def write(rules: Rules, enforced: Sequence[Tool]) -> str:
        choices = [] if turn.forces_call else [_answer(rules, format_, turn)]
        choices += [_forced_calls(rules, format_.calls, turn, enforced)] if turn.callable_tools else []
        return (f"{_LINE_BREAKS} " if after_thinking else "") + either(choices)

    tools = turn.callable_tools
    return _as_far_as_possible(write, tools, [tool for tool in tools if tool.strict])


def call_grammar(calls: Calls, tools: Sequence[Tool], enforced: Sequence[Tool]) -> str:
    """Holds a call from its first tag to the end of its arguments. Only `enforced` tools are held to their schemas."""

    def head(names: Sequence[str]) -> str:
        return pattern(*(layout(text).loose(names) for text in calls.heads))

    def write(rules: Rules, enforced: Sequence[Tool]) -> str:
        choices = [f"{head([tool.name])} {_exact_arguments(rules, tool, calls)}" for tool in enforced]
        if free := sorted({tool.name for tool in tools} - {tool.name for tool in enforced}):
            choices.append(f"{head(free)} {rules.add(calls.arguments.loose(rules, calls))}")
            choices += [name_behind_rule(rules, calls, free)] if calls.nameless_head else []
        leads = pattern(*(layout(text).loose() for text in (*calls.openers, *calls.weak_openers, *calls.onward_leads)))
        return f"{leads} {either(choices)} /{ANYTHING}/"

    # No request is refused here: a strict schema is relaxed like any other, and the parser checks the whole call.
    return _as_far_as_possible(write, [replace(tool, strict=False) for tool in enforced], ())
