"""Granite 3: a JSON list. The template asks for a control token before it, and the model often writes a plain tag."""

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.json_arguments import object_calls

GRANITE = Format(
    name="Granite",
    calls=object_calls(
        openers=("<|tool_call|>·[·", "<tool_call>·[·"),
        weak_openers=("<|tool_call|>·", "<tool_call>·"),
        closer="]",
        remnants=("</tool_call>",),
        between=", ",
        listed=True,
    ),
    signs=("<|tool_call|>", "<|start_of_role|>"),
)
