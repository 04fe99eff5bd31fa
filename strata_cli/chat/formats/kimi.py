"""Kimi: K2's numbered JSON calls, and K3's sections, which three control tokens open and close."""

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import Calls, Format, Thoughts
from strata_cli.chat.markup.json_arguments import JsonArguments

KIMI_2 = Format(
    name="Kimi K2",
    calls=Calls(
        openers=("<|tool_calls_section_begin|>·",),
        weak_openers=("",),
        heads=(
            "<|tool_call_begin|>·functions.{name}:{id}·<|tool_call_argument_begin|>",
            "<|tool_call_begin|>·«functions.»{name}·<|tool_call_argument_begin|>",
        ),
        arguments=JsonArguments(),
        tail="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        listed=True,
        call_id="functions.{name}:{index}",
    ),
    signs=("<|tool_calls_section_begin|>",),
)
KIMI_3 = Format(
    name="Kimi K3",
    calls=Calls(
        openers=("«<|open|>response<|sep|><|close|>response<|sep|>»<|open|>tools<|sep|>",),
        heads=('<|open|>call tool="{name}"« index="{id}"»<|sep|>',),
        arguments=Elements(
            start='·<|open|>argument key="{key}"« type="{type}"»<|sep|>',
            end="<|close|>argument<|sep|>",
            finishes=("·<|close|>call<|sep|>",),
            type_words={"integer": "number"},
        ),
        closer="<|close|>tools<|sep|>",
        listed=True,
    ),
    thoughts=Thoughts(
        openers=("<|open|>think<|sep|>",),
        closers=("<|close|>think<|sep|>",),
        off={"thinking": False},
        effort_argument="thinking_effort",
    ),
    answer="<|open|>response<|sep|>",
    skipped=("<|close|>{word}<|sep|>",),
)
