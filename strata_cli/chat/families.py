"""How each family of models marks up reasoning and tool calls. The chat template says which one a model is of."""

from dataclasses import dataclass, replace
from enum import Enum, auto

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


class CallSyntax(Enum):
    JSON = auto()  # <tool_call>{"name": …, "arguments": {…}}</tool_call>
    JSON_LIST = auto()  # <|tool_call|>[{"name": …, "arguments": {…}}, …]
    XML = auto()  # <tool_call><function=NAME><parameter=KEY>raw value</parameter></function></tool_call>
    HARMONY = auto()  # <|channel|>commentary to=functions.NAME<|message|>{…}<|call|>


@dataclass(frozen=True)
class Family:
    name: str
    syntax: CallSyntax
    call_openers: tuple[str, ...]  # the first is the one that Strata writes
    markers: tuple[str, ...] = (CALL_CLOSE,)
    thinks: bool = False
    trained_on_template: bool = True  # if not, the template's way with tools is one that Strata can't parse

    @property
    def tags(self) -> frozenset[str]:
        """All that the parser gives a meaning to."""
        thinking = (THINK_OPEN, THINK_CLOSE) if self.thinks and self.syntax is not CallSyntax.HARMONY else ()
        return frozenset((*self.call_openers, *self.markers, *thinking))


HARMONY = Family("Harmony", CallSyntax.HARMONY, (), (START, CHANNEL, CONSTRAIN, MESSAGE, END), thinks=True)
QWEN_XML = Family("Qwen XML", CallSyntax.XML, (CALL_OPEN,))
# Granite's template asks for its control token, and the model often writes the plain tag.
GRANITE = Family("Granite", CallSyntax.JSON_LIST, ("<|tool_call|>", CALL_OPEN))
HERMES = Family("Hermes", CallSyntax.JSON, (CALL_OPEN,))
GENERIC = replace(HERMES, name="generic", trained_on_template=False)

_SIGNS = (
    (HARMONY, (CHANNEL, MESSAGE)),
    (QWEN_XML, (CALL_OPEN, "<function=", "<parameter=")),
    (GRANITE, ("<|tool_call|>", "<|start_of_role|>")),
    (HERMES, (CALL_OPEN, '"arguments')),
)


def family_of(template: str) -> Family:
    text = template.replace('\\"', '"')
    family = next((family for family, signs in _SIGNS if all(sign in text for sign in signs)), GENERIC)
    return replace(family, thinks=True) if THINK_OPEN in template or THINK_CLOSE in template else family
