"""Harmony, which gpt-oss speaks: a reply is a series of messages, each with a header that says what it is."""

from strata_cli.chat.markup.format import Calls, Format, Thoughts
from strata_cli.chat.markup.json_arguments import JsonArguments

_START = "<|start|>assistant"
_REST_OF_HEADER = "«·<|channel|>·{word}»«␣{word}»«·<|constrain|>·{word}»·<|message|>"

HARMONY = Format(
    name="Harmony",
    calls=Calls(
        # The model writes the recipient after the channel, and its template before.
        openers=(f"«{_START}»<|channel|>·{{word:commentary}} to=", f"{_START} to="),
        heads=("functions.{name} <|constrain|>json<|message|>", "«functions.»{name}" + _REST_OF_HEADER),
        arguments=JsonArguments(),
        between="<|end|>",
        parallel=False,
    ),
    thoughts=Thoughts(openers=(f"«{_START}»<|channel|>·analysis<|message|>",), closers=("<|end|>",), repeats=True),
    turn_start=_START,
    answer=f"«{_START}»<|channel|>·final<|message|>",
    skipped=(
        f"«{_START}»<|channel|>·{{word}}« to={{name}}»{_REST_OF_HEADER}",
        f"{_START} to={{name}}{_REST_OF_HEADER}",
        _START,
        "<|message|>",
    ),
    enders=("<|call|>", "<|return|>"),
    signs=("<|channel|>", "<|message|>"),
)
