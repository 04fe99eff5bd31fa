"""Templates as they are really saved. Each shows the user's message, or is refused."""

import json

import pytest

from strata_cli.base.errors import StrataError
from strata_cli.chat.conversation import Message, Turn
from strata_cli.chat.prompt.template import PLAIN_TEMPLATE, Template, template_in
from tests.support.asking import MESSAGES, ask
from tests.support.scripted import ScriptedModel
from tests.support.tiny import CHATML

PARTS = "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"


def test_a_template_that_reads_only_parts_gets_every_message_as_parts():
    template = Template(PARTS, "", "")
    template.check_shows_messages()
    messages = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant")]
    assert template.render(messages, {}) == "[system]SYSTEM[user]USER[assistant]ASSISTANT" and template.takes_system


def test_only_the_roles_that_need_parts_get_them():
    user = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}" + user + "{% else %}<{{ m.content }}>{% endif %}{% endfor %}"
    )
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    assert Template(source, "", "").render(messages, {}) == "<system>user<assistant>"


@pytest.mark.parametrize("source", ["chatml", "<!DOCTYPE html><html>Loading</html>", "{# a comment #}"])
def test_one_that_shows_no_message_is_refused(source):
    with pytest.raises(StrataError, match="leaves the user's message out"):
        Template(source, "", "").check_shows_messages()


def test_one_that_is_saved_in_json_is_taken_out():
    several = [{"name": "rag", "template": "other"}, {"name": "default", "template": CHATML}]
    assert template_in(CHATML) == CHATML
    for saved in (CHATML, several, {"chat_template": CHATML}, {"chat_template": several}):
        assert template_in(json.dumps(saved)) == CHATML
    for saved in ({"model_max_length": 8}, {"chat_template": several[:1]}):
        with pytest.raises(StrataError, match="is JSON"):
            template_in(json.dumps(saved))


def test_earlier_reasoning_becomes_a_block_only_for_a_template_that_needs_one(real_template):
    history = [Message("user", ["Hi"]), Message("assistant", ["Hello"], "Hm."), Message("user", ["Well?"])]
    for name, shown in (("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Hello"), (None, "\nHello<")):
        model = ScriptedModel("", template=real_template(name) if name else CHATML)
        model.prepare(Turn(messages=history))
        assert shown in model.engine.prompts[-1]


@pytest.mark.parametrize("rest", ["\n\nUser: And then?", "\nUser: And then?"])
def test_a_base_models_turn_ends_where_it_begins_the_users(rest):
    reply = ask(MESSAGES, says=f"Paris.{rest}", template=PLAIN_TEMPLATE).reply
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("Paris.", "end_turn")
