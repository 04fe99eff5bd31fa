"""DeepSeek: a name and JSON between control tokens up to V3.1, and elements in its own markup, DSML, since."""

from dataclasses import replace

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import Calls, Format
from strata_cli.chat.markup.json_arguments import JsonArguments

_V3_1 = Calls(
    openers=("<｜tool▁calls▁begin｜>·",),
    weak_openers=("",),
    heads=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
    arguments=JsonArguments(),
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
    listed=True,
)
DEEPSEEK_V3_1 = Format(name="DeepSeek V3.1", calls=_V3_1, signs=("<｜tool▁call▁begin｜>",))
DEEPSEEK_V3 = Format(
    name="DeepSeek V3",
    calls=replace(
        _V3_1,
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n«```json\n»",),
        tail="\n«```»<｜tool▁call▁end｜>",
        between="\n",
    ),
    signs=("<｜tool▁call▁begin｜>", "```json"),
)


def _dsml(block: str, mark: str = "｜DSML｜") -> Format:
    others = dict.fromkeys(("null", "boolean", "integer", "number", "array", "object"), "false")
    arguments = Elements(
        start=f'\n<{mark}parameter name="{{key}}"« string="{{type}}"»>',
        end=f"</{mark}parameter>",
        finishes=(f"\n</{mark}invoke>",),
        type_words={"string": "true", **others},
    )
    calls = Calls(
        openers=(f"<{mark}{block}>\n",),
        weak_openers=("",),
        heads=(f'<{mark}invoke name="{{name}}">',),
        arguments=arguments,
        closer=f"\n</{mark}{block}>",
        between="\n",
        listed=True,
    )
    return Format(name="DeepSeek DSML", calls=calls)


DSML = (_dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", "｜DSML｜ "))
