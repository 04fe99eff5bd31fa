"""What becomes of each kind of content in a message."""

import base64
import json
import re

import pytest

from strata_cli.base.errors import RequestError
from strata_cli.server.guards import parse_body
from tests.support.asking import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    PDF,
    RED,
    RESPONSES,
    TALKING,
    ask,
    step,
    tool,
    user,
)
from tests.support.bodies import APIS, picture_part, png


def unreadable_parts(api):
    files = {
        CHAT: {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}},
        MESSAGES: {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}},
        RESPONSES: {"type": "input_file", "filename": "a.pdf", "file_id": "file_1"},
    }
    return {
        "A PDF can't": files[api],
        "damaged": picture_part(api, RED[:120]),
        "base64": picture_part(api, "not base64!"),
        "fetches no URLs": picture_part(api, ""),
        "'hologram'": {"type": "hologram", "text": [1], "source": 7, "content": [[]], "image_url": []},
    }


@pytest.mark.parametrize("api", TALKING)
def test_what_cannot_be_read_is_refused_in_a_new_question_and_is_a_placeholder_everywhere_else(api):
    for words, part in [*unreadable_parts(api).items(), ("can't see pictures", picture_part(api, RED))]:
        sees = "can't see" not in words
        answered, tools = [*HELLO, {"role": "assistant", "content": "Hi"}], [tool(api, "find")]
        for question in (user(part), user(part) + HELLO, answered + user(part)):
            for offered in ([], tools):
                with pytest.raises(RequestError, match=words):
                    ask(api, question, sees=sees, tools=offered)
        for history in (
            user(part) + answered + HELLO,
            HELLO + step(api, [part]),
            HELLO + step(api, "Read.") + user(part),
            answered + user(part) + HELLO,  # it was refused, and the agent kept it
        ):
            assert "was left out here" in ask(api, history, sees=sees, tools=tools).prompt


def text_file(api, data, media_type):
    encoded = base64.b64encode(data).decode()
    file = {"filename": "a.csv", "file_data": f"data:{media_type};base64,{encoded}"}
    return {
        CHAT: {"type": "file", "file": file},
        MESSAGES: {"type": "document", "source": {"type": "base64", "media_type": media_type, "data": encoded}},
        RESPONSES: {"type": "input_file", **file},
    }[api]


@pytest.mark.parametrize("api", TALKING)
def test_a_text_file_is_read_in_its_charset_or_refused(api):
    for charset, text in {"cp932": "東京", "Windows-1252": "5 €", "UTF-16LE": "é", "utf-8": "\ufeffé"}.items():
        prompt = ask(api, user(text_file(api, text.encode(charset), f'text/csv; charset="{charset}"'))).prompt
        assert f"\n{text.lstrip(chr(0xFEFF))}<" in prompt
    for data, media_type in [
        ("é".encode("cp1252"), "text/csv"),
        ("é".encode("cp1252"), "text/csv;charset=utf-8"),
        ("ab".encode("utf-16-le"), "text/csv"),
        (b"a", "text/csv;charset=klingon"),
        (b"a", "text/csv;charset=punycode"),
    ]:
        with pytest.raises(RequestError, match="UTF-8"):
            ask(api, user(text_file(api, data, media_type)))


@pytest.mark.parametrize("api", TALKING)
def test_a_name_reaches_a_template_that_shows_it(api):
    template = "{% for m in messages %}[{{ m.name }}|{{ m.content }}]{% endfor %}"
    spoken = [("user", "ann"), ("assistant", "bot"), ("user", "bo"), ("system", "a"), ("system", "b"), ("user", "cy")]
    history = [{"role": role, "name": name, "content": "Hi"} for role, name in spoken]
    assert ask(api, history, template=template).prompt == "[ann|Hi][bot|Hi][bo|Hi][a|Hi\n\nb: Hi][cy|Hi]"


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        (CHAT, {"messages": [{"role": "system", "content": "x-anthropic-billing-header: 1\nBe kind."}]}, "\nBe kind."),
        (CHAT, {"messages": [{"role": "user", "content": "Look", "images": [RED]}]}, "Look<picture>"),
        (CHAT, {"messages": [{"role": "assistant", "content": "Well", "refusal": "No"}, *HELLO]}, "Well\nNo"),
        (MESSAGES, {"messages": user({"type": "web_fetch_tool_result", "content": "東京" * 200})}, "東京" * 200),
        (RESPONSES, {"input": user({"type": "input_file", "file_data": "data:text/plain,text%21"})}, "text!"),
        (
            RESPONSES,
            {
                "tools": [
                    {"type": "namespace", "name": "ci", "description": "Ask first", "tools": [tool(RESPONSES, "f")]}
                ]
            },
            "Ask first",
        ),
    ],
    ids=["after the billing header", "images", "refusal", "text without spaces", "plain data URL", "namespace"],
)
def test_no_input_is_dropped(api, fields, words):
    assert words in ask(api, **fields).prompt


def test_older_pictures_give_way_sixteen_at_a_time():
    shot = step(MESSAGES, [picture_part(MESSAGES, RED)])
    kept = [len(ask(MESSAGES, HELLO + shot * count).request.pictures) for count in (32, 33, 48, 49)]
    assert kept == [32, 17, 32, 17]
    assert len(ask(MESSAGES, HELLO + shot * 9 + user(*[picture_part(MESSAGES, RED)] * 30)).request.pictures) == 30
    with pytest.raises(RequestError, match="up to 32 pictures"):
        ask(MESSAGES, user(*[picture_part(MESSAGES, RED)] * 33))


def test_text_is_read_from_every_block_that_holds_it():
    note = base64.b64encode("Noté".encode("utf-16")).decode()
    search = {"type": "web_search_result", "title": "Found", "encrypted_content": "secret"}
    blocks = [
        {"type": "search_result", "source": "book/7", "title": "Hours", "content": [{"type": "text", "text": "Nine"}]},
        {
            "type": "document",
            "title": "Log",
            "source": {"type": "content", "content": [{"type": "text", "text": "One"}]},
        },
        {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": note}},
        {"type": "web_search_tool_result", "content": [search]},
        {"type": "compaction", "content": "So far"},
    ]
    prompt = ask(MESSAGES, user(*blocks)).prompt
    assert re.search("Hours.*book/7.*Nine.*Log.*One.*Noté.*Found.*So far", prompt, re.DOTALL) and "secret" not in prompt
    for api in TALKING:
        assert '{"rows": 3}' in ask(api, HELLO + step(api, {"rows": 3})).prompt


def test_base64_is_read_in_each_of_its_forms():
    data = png("red") + b"\xfb\xff\xff" * 3
    plain = base64.b64encode(data).decode()
    forms = (plain.replace("/", "_"), plain.replace("+", "-").rstrip("="), base64.encodebytes(data).decode())
    for form in (*forms, plain.replace("/", "%2F")):
        assert ask(CHAT, user(picture_part(CHAT, form))).request.pictures[0].data == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("escaped", [True, False])
def test_a_lone_surrogate_becomes_a_replacement_character(encoding, escaped):
    data = json.dumps({"prompt": "a\ud83d 😀"}, ensure_ascii=escaped).encode(encoding, "surrogatepass")
    assert parse_body(data, APIS[COMPLETIONS].Body).prompt == "a\ufffd 😀"
