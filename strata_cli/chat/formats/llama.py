"""Llama 3 and 4: a bare JSON object, which only a real tool's name tells from an answer."""

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.json_arguments import object_calls

LLAMA = Format(
    name="Llama",
    calls=object_calls("parameters", weak_openers=("", "<|python_tag|>·"), remnants=(";",), parallel=False),
    skipped=("<|python_start|>", "<|python_end|>", "<|python_tag|>"),
)
