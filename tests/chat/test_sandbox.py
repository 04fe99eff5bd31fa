"""The Jinja that templates run in: it stops when told to, and cuts searches short without changing a character."""

import threading

import pytest

from strata_cli.base.cancellation import WorkCancelled, run_cancellable
from strata_cli.chat.prompt import sandbox
from strata_cli.chat.prompt.template import Template

GEMMA = "google-gemma-4-31B-it"


def history(steps):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"key": 1}}}
    step = [
        {"role": "user", "content": "Do it."},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        *[{"role": "tool", "content": "Result", "tool_call_id": "c"}] * 2,
        {"role": "assistant", "content": "Done."},
    ]
    return step * steps


def test_a_template_that_writes_nothing_stops_once_it_is_cancelled():
    cancelled, passes = threading.Event(), []

    def note():
        passes.append(1)
        if len(passes) == 3:
            cancelled.set()

    template = Template("{% for n in range(1000) %}{% set _ = note() %}{% endfor %}", "", "")
    with pytest.raises(WorkCancelled):
        run_cancellable(lambda: template.render([], {"note": note}), cancelled)
    assert len(passes) == 3


def test_gemmas_searches_are_cut_short_and_its_text_stays_the_same(real_template, monkeypatch):
    def render(steps):
        lookups = []
        monkeypatch.setattr(sandbox, "stop_if_cancelled", lambda: lookups.append(1))
        return Template(real_template(GEMMA), "", "").render(history(steps), {}), len(lookups)

    (text, little), (_, much) = render(6), render(60)
    assert much <= 12 * little
    monkeypatch.setattr(sandbox, "_break_when_done", lambda loop: None)
    assert render(6)[0] == text and render(60)[1] > 2 * much


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{% if not state.done %}{{ n }}{% set state.done = n == 1 %}{% endif %}", "01"),
        ("{% if not state.done %}{{ n }}{% set state.done = true %}{% else %}-{% endif %}", "0---"),
        ("{% if state.done %}{% else %}{{ n }}{% set state.done = n == 2 %}{% endif %}", "012"),
        ("{% if loop.first %}{% else %}{{ n }}{% endif %}", "123"),
        ("{% if not n.real %}{{ n }}{% endif %}{{ n }}", "00123"),
    ],
)
def test_a_loop_is_left_early_only_where_no_later_pass_would_do_anything(body, text):
    source = "{% set state = namespace(done=false) %}{% for n in range(4) %}" + body + "{% endfor %}"
    assert Template(source, "", "").render([], {}) == text
