"""A JSON list of calls in a pair of tags: Nemotron Nano 2, Hunyuan A13B and Apriel."""

from dataclasses import replace

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.json_arguments import object_calls


def _in_tags(name: str, tag: str) -> Format:
    calls = object_calls(openers=(f"<{tag}>·[·",), closer=f"·]</{tag}>", between=", ", listed=True)
    return Format(name=name, calls=replace(calls, remnants=(*calls.remnants, f"</{tag}>")))


NEMOTRON_2 = _in_tags("Nemotron 2", "TOOLCALL")
JSON_LIST = _in_tags("JSON list", "tool_calls")
