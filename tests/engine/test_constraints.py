"""Grammars in the engine: when they are compiled, and how they bear on the repetition guard."""

import threading

import pytest

from strata_cli.base.sampling import Sampling
from strata_cli.engine.types.events import FinishReason
from strata_cli.llama import grammar
from tests.support.rig import Rig

LOVES_ZEROS = Sampling(temperature=0, logit_bias={ord("0"): 100})


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that were compiled. Each waits at `compiled.gate`."""

    class Compiled(list):
        gate = threading.Event()

    texts, matcher = Compiled(), grammar.LLMatcher

    def compile_at_the_gate(tokenizer, lark, **options):
        assert texts.gate.wait(60)
        texts.append(lark)
        return matcher(tokenizer, lark, **options)

    texts.gate.set()
    monkeypatch.setattr(grammar, "LLMatcher", compile_at_the_gate)
    return texts


def test_a_grammar_is_compiled_once_while_other_replies_go_on(tiny, compiled):
    with Rig(tiny) as rig:
        compiled.gate.clear()
        held = [rig.ask("abc", grammar='start: "xy"') for _ in range(3)]
        free = rig.ask("abc", max_tokens=5)
        while not free.finish:
            rig.step()
        assert free.text == "defgh" and not compiled
        compiled.gate.set()
        held += [rig.ask("abc", grammar='start: "xy"') for _ in range(60)]
        rig.finish()
        held.append(rig.finish(rig.ask("a next turn", grammar='start: "xy"')))
    assert {reply.text for reply in held} == {"xy"} and len(compiled) == 1


def test_only_the_latest_grammars_are_kept_and_a_long_queue_is_not_compiled_ahead(tiny, compiled):
    with Rig(tiny) as rig:
        replies = [rig.ask("abc", grammar=f'start: "{number}"') for number in range(60)]
        while not replies[0].finish:
            rig.step()
        assert len(compiled) < 30
        rig.finish()
        assert [reply.text for reply in replies] == [str(number) for number in range(60)]
        for number in (59, 0):
            rig.finish(rig.ask("abc", grammar=f'start: "{number}"'))
    assert compiled[60:] == ['start: "0"']


def test_a_bad_grammar_is_refused_before_its_prompt_is_read(tiny):
    with Rig(tiny) as rig:
        finishes = [rig.finish(rig.ask("abc", grammar="start: missing")).finish for _ in range(2)]
    assert all(finish.refused and "can't be enforced" in finish.detail for finish in finishes) and not rig.batches


@pytest.mark.parametrize(
    ("lark", "length"),
    [
        ('start: /0{256}/ "!"', 257),
        ('start: /0{600}/ "!"', 601),
        ('start: /0{200}[0-9]{100}/ "!"', 301),
        ('start: /(0 ?){300}/ "!"', None),
    ],
)
def test_the_repetition_guard_leaves_a_run_that_the_grammar_demands(tiny, lark, length):
    with Rig(tiny) as rig:
        reply = rig.finish(rig.ask("abc", grammar=lark, sampling=LOVES_ZEROS))
    assert reply.finish.reason is FinishReason.END_OF_TURN and reply.text.endswith("!")
    assert length in (None, len(reply.text))


@pytest.mark.parametrize("lark", ['start: /[0-9]+/ "!"', "start: /0+/"])
def test_the_repetition_guard_cuts_a_run_that_the_grammar_only_allows(tiny, lark):
    with Rig(tiny) as rig:
        reply = rig.finish(rig.ask("abc", grammar=lark, sampling=LOVES_ZEROS))
    assert (reply.finish.reason, reply.text) == (FinishReason.REPETITION, "0" * 256)
