"""Mistral: a JSON list in Mixtral's day, and since then a name and JSON between control tokens."""

from dataclasses import replace

from strata_cli.chat.markup.format import Calls, Format, Thoughts
from strata_cli.chat.markup.json_arguments import JsonArguments, object_calls

_WITH_ID, _WITHOUT_ID = "{name}[CALL_ID]{id}[ARGS]", "{name}[ARGS]"
_CALLS = Calls(openers=("[TOOL_CALLS]",), heads=(_WITHOUT_ID,), arguments=JsonArguments())

MISTRAL = Format(name="Mistral", calls=_CALLS, signs=("[TOOL_CALLS]", "[ARGS]"))
MISTRAL_WITH_IDS = Format(name="Mistral", calls=replace(_CALLS, heads=(_WITH_ID, _WITHOUT_ID)))
MISTRAL_LIST = Format(
    name="Mistral list",
    calls=object_calls(openers=("[TOOL_CALLS]·[·",), closer="]", between=", ", listed=True),
    signs=("[TOOL_CALLS]",),
)
MISTRAL_THOUGHTS = Thoughts(openers=("[THINK]",), closers=("[/THINK]",))
