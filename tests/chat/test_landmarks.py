from dataclasses import replace

import pytest

from strata_cli.chat.conversation import Message, Tool, ToolCall, Turn
from strata_cli.chat.prompt.landmarks import find_landmarks
from strata_cli.chat.prompt.prompter import Prompter
from strata_cli.chat.prompt.template import Template
from strata_cli.engine.kv.prefix import common_prefix
from tests.support.tiny import CHATML

HEAD = [Message("system", ["x-anthropic-billing-header: this is dropped", "Be brief."])]
LOOP = [
    Message("user", ["First."]),
    Message("assistant", ["Done."]),
    Message("user", ['  Now "this".\n']),
    Message("system", ["A reminder. " * 20]),
    Message("assistant", reasoning="Look first.", calls=[ToolCall("read", "{}", "call00001")]),
    Message("tool", ['It says\n"hello".'], call_id="call00001"),
]
TURN = Turn(messages=HEAD + LOOP, tools=[Tool("read")])


def weighted_landmarks(source):
    prompter = Prompter(Template(source, "", ""), {})

    def render(messages):
        return "".join(
            part for part in prompter.prompt(replace(TURN, messages=messages)).parts if isinstance(part, str)
        )

    landmarks = find_landmarks(TURN, prompter.prompt(TURN).parts, lambda tagged: prompter.prompt(tagged).parts)
    return render, [landmark for landmark in landmarks if landmark.weight]


def test_they_stand_at_the_head_around_the_last_user_message_and_at_the_end():
    render, landmarks = weighted_landmarks(CHATML)
    text, (head, edit, loop, end) = render(TURN.messages), (landmark.position for landmark in landmarks)
    assert (
        text[head:].lstrip().startswith("First.")
        and text[edit:].lstrip().startswith('Now "this".')
        and text[:end].endswith('"hello".')
    )
    assert [landmark.message for landmark in landmarks] == [1, 3, 5, 6] and text[:loop].endswith("reminder.")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "GLM-4.6"])
def test_each_next_prompt_leaves_just_after_one(real_template, name):
    render, landmarks = weighted_landmarks(real_template(name))
    text = render(TURN.messages)
    for later in (
        [*HEAD, Message("user", ["Other."])],
        [*HEAD, *LOOP[:2], Message("user", ["Edited."])],
        [*HEAD, *LOOP, *LOOP[-2:]],
        [*HEAD, *LOOP, Message("assistant", ["Hello."]), Message("user", ["Thanks."])],
    ):
        shared = common_prefix(text, render(later))
        assert any(0 <= shared - landmark.position < 80 for landmark in landmarks), text[:shared][-200:]
