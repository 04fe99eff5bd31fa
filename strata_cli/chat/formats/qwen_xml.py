"""Qwen3-Coder's XML, which Qwen3.5 and later, Nemotron 3 and Step share, and Seed's variant of it."""

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import Calls, Format, Thoughts


def _calls(tag: str, padding: str) -> Calls:
    finishes = ("\n</function>", f"\n</{tag}>")
    return Calls(
        openers=(f"<{tag}>\n",),
        weak_openers=("",),
        heads=("<function={name}>",),
        arguments=Elements(start="\n<parameter={key}>", end="</parameter>", finishes=finishes, padding=padding),
        closer=f"\n</{tag}>",
        between="\n",
    )


QWEN_XML = Format(name="Qwen XML", calls=_calls("tool_call", "\n"), signs=("<tool_call>", "<function=", "<parameter="))
SEED = Format(
    name="Seed",
    calls=_calls("seed:tool_call", ""),
    thoughts=Thoughts(openers=("<seed:think>",), closers=("</seed:think>\n",), off={"thinking_budget": 0}),
)
