"""MiniMax: M1's lines of JSON and M2's elements."""

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import THINK, Calls, Format
from strata_cli.chat.markup.json_arguments import object_calls

MINIMAX_1 = Format(
    name="MiniMax M1",
    calls=object_calls(openers=("<tool_calls>\n",), closer="\n</tool_calls>", between="\n", listed=True),
    thoughts=THINK,  # its template doesn't show this
)
MINIMAX_2 = Format(
    name="MiniMax M2",
    calls=Calls(
        openers=("<minimax:tool_call>\n",),
        weak_openers=("",),
        heads=('<invoke name="{name}">',),
        arguments=Elements(
            start='\n<parameter name="{key}">', end="</parameter>", finishes=("\n</invoke>", "\n</minimax:tool_call>")
        ),
        closer="\n</minimax:tool_call>",
        between="\n",
        listed=True,
    ),
)
