"""A JSON object in a pair of tags: Qwen3, Granite 4, and what a model with no format of its own is asked for."""

from dataclasses import replace

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.json_arguments import object_calls

HERMES = Format(
    name="Hermes",
    calls=object_calls(
        openers=("<tool_call>\n",), weak_openers=("<tool_call>·[·",), closer="\n</tool_call>", between="\n"
    ),
    signs=("<tool_call>", '"arguments'),
)
GENERIC = replace(HERMES, name="generic", native=False)
