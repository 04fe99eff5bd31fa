"""GLM's pairs of keys and values, which Ling and Laguna share, and the variants of Hunyuan and K2 Horizon."""

from strata_cli.chat.markup.elements import Elements
from strata_cli.chat.markup.format import Calls, Format, Thoughts


def _pairs(tag: str) -> Elements:
    """`tag` makes a tag's full name of its plain one."""
    key, value, call = map(tag.format, ("arg_key", "arg_value", "tool_call"))
    return Elements(start=f"\n<{key}>{{key}}</{key}>\n<{value}>", end=f"</{value}>", finishes=(f"\n</{call}>",))


def _listed(tag: str, after_name: str = "") -> Calls:
    block, call = map(tag.format, ("tool_calls", "tool_call"))
    return Calls(
        openers=(f"<{block}>\n",),
        weak_openers=("",),
        heads=(f"<{call}>{{name}}{after_name}",),
        arguments=_pairs(tag),
        closer=f"\n</{block}>",
        between="\n",
        listed=True,
    )


def _hunyuan(suffix: str) -> Format:
    thoughts = Thoughts(
        openers=(f"<think{suffix}>",),
        closers=(f"</think{suffix}>",),
        on={"reasoning_effort": "high"},
        off={"reasoning_effort": "no_think"},
    )
    return Format(name="Hunyuan", calls=_listed("{}" + suffix, f"<tool_sep{suffix}>"), thoughts=thoughts)


GLM = Format(
    name="GLM",
    calls=Calls(
        openers=("<tool_call>",),
        weak_openers=("<tool_call>·",),
        heads=("{name}",),
        arguments=_pairs("{}"),
        between="\n",
    ),
    enders=("<|observation|>", "<|user|>"),
    signs=("<tool_call>", "<arg_key>"),
)
HUNYUAN = (_hunyuan(":opensource"), _hunyuan(""))

_PACES = ("think", "think_fast", "think_faster")  # one for each effort
HORIZON = Format(
    name="K2 Horizon",
    calls=_listed("ifm|{}"),
    thoughts=Thoughts(
        openers=tuple(f"<ifm|{pace}>\n" for pace in _PACES), closers=tuple(f"</ifm|{pace}>" for pace in _PACES)
    ),
)
