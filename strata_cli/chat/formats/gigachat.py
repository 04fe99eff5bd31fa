"""GigaChat: one JSON object, as a message of its own in version 3 and after a control token in 3.1."""

from strata_cli.chat.markup.format import Format
from strata_cli.chat.markup.json_arguments import object_calls

GIGACHAT = tuple(
    Format(name="GigaChat", calls=object_calls(openers=(opener,), parallel=False), skipped=("<|message_sep|>\n\n",))
    for opener in ("<|message_sep|>\n\nfunction call<|role_sep|>\n", "<|function_call|>·")
)
