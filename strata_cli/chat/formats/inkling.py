"""Inkling: a series of messages, each with a control token that says what it holds."""

from strata_cli.chat.markup.format import Format, Thoughts
from strata_cli.chat.markup.json_arguments import object_calls

_START, _CALL, _END = "<|message_model|>", "<|content_invoke_tool_json|>", "<|end_message|>"

INKLING = Format(
    name="Inkling",
    calls=object_calls("args", '{·"name"·:·"{name}"', openers=(f"{_START}«{{recipient}}»{_CALL}", _CALL), closer=_END),
    thoughts=Thoughts(
        openers=(f"«{_START}»<|content_thinking|>",), closers=(_END,), repeats=True, off={"reasoning_effort": "none"}
    ),
    turn_start=_START,
    answer=f"«{_START}»<|content_text|>",
    skipped=(_START,),
    enders=("<|content_model_end_sampling|>",),
)
