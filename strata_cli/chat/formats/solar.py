"""Solar Open: a series of messages, each with a control token that says what it holds."""

from strata_cli.chat.markup.format import Calls, Format, Thoughts
from strata_cli.chat.markup.json_arguments import JsonArguments

_START = "<|begin|>assistant"

SOLAR = Format(
    name="Solar",
    calls=Calls(
        openers=(f"«{_START}»<|tool_calls|>",),
        heads=("<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",),
        arguments=JsonArguments(),
        tail="<|tool_call:end|>",
        listed=True,
    ),
    thoughts=Thoughts(openers=(f"«{_START}»<|think|>",), closers=("<|end|>",), repeats=True),
    turn_start=_START,
    answer=f"«{_START}»<|content|>",
    skipped=(_START,),
    enders=("<|calls|>", "<|flush|>"),
)
