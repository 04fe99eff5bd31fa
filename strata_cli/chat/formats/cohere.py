"""Cohere: thinking, text and a JSON list of calls, each between its own two control tokens."""

from dataclasses import replace

from strata_cli.chat.markup.format import Format, Thoughts
from strata_cli.chat.markup.json_arguments import object_calls

COHERE = Format(
    name="Cohere",
    calls=object_calls(
        "parameters",
        '{·«"tool_call_id"·: "{id}"·, »"tool_name"·: "{name}"',
        openers=("<|START_ACTION|>·[\n    ",),
        closer="\n]<|END_ACTION|>",
        remnants=("<|END_ACTION|>",),
        between=",\n    ",
        listed=True,
    ),
    thoughts=Thoughts(openers=("<|START_THINKING|>",), closers=("<|END_THINKING|>",)),
    answer="<|START_TEXT|>",
    skipped=("<|END_TEXT|>",),
)
# Command R7B and Command A
COHERE_RESPONSE = replace(
    COHERE, answer="<|START_RESPONSE|>", skipped=("<|END_RESPONSE|>",), signs=("<|START_ACTION|>", "<|START_RESPONSE|>")
)
