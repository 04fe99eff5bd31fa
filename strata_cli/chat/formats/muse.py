"""Muse: a series of messages, each to the model itself, to the user or to a tool."""

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import Calls, Format, Thoughts

_START = "<|start|>assistant"
_HEADER = _START + " to={recipient}<|message|>"

MUSE = Format(
    name="Muse",
    calls=Calls(
        openers=(f"«{_HEADER}»<atem:function_calls>\n",),
        heads=('<atem:invoke name="{name}">',),
        arguments=Elements(
            start='\n<atem:parameter name="{key}">', end="</atem:parameter>", finishes=("\n</atem:invoke>",)
        ),
        closer="\n</atem:function_calls>",
        between="<|eom|>",
        continuations=("",),
    ),
    thoughts=Thoughts(
        openers=(f"{_START} to=self<|message|>",), closers=("<|eom|>",), repeats=True, off={"disable_reasoning": True}
    ),
    turn_start=_START,
    answer=f"{_START} to=user<|message|>",
    skipped=(_HEADER, _START, "<|message|>"),
)
