import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_cli.base.patterns import longest_of
from strata_cli.engine.tokenizer import tokenize
from strata_cli.engine.types.messages import Seam, Tokenize
from strata_cli.llama.library import llama
from strata_cli.llama.vocabulary import load_vocabulary


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return load_vocabulary([tiny])


@given(st.sets(st.text("ab<", min_size=1, max_size=4), max_size=6), st.text("ab<c", max_size=12))
def test_a_trie_shaped_pattern_finds_the_longest_word(words, text):
    plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    assert re.findall(longest_of(words), text) == re.findall(plain, text)


def assert_cutting_changes_no_token(vocabulary, data):
    specials = sorted(vocabulary.special)
    fragments = st.sampled_from([*specials[:8], *specials[-8:], " ", "  ", "\n", "a", "é b", "<|", "<"])
    text = "".join(data.draw(st.lists(fragments, max_size=12)))
    assert vocabulary.encode(text) == vocabulary._tokenize(text)


@given(st.data())
def test_cutting_at_special_tokens_changes_no_token(vocabulary, data):
    assert_cutting_changes_no_token(vocabulary, data)


@pytest.fixture(scope="module", params=["llama-spm", "phi-3", "qwen2", "gemma-4"])
def real_vocabulary(request, llama_source):
    return load_vocabulary([llama_source / "models" / f"ggml-vocab-{request.param}.gguf"])


@given(st.data())
def test_nor_in_real_vocabularies_that_add_or_strip_spaces(real_vocabulary, data):
    assert_cutting_changes_no_token(real_vocabulary, data)


def test_llama_cpp_never_gets_more_than_one_special_token_at_a_time(vocabulary, monkeypatch):
    end, sizes, real = vocabulary.decode([vocabulary.eos]), [], llama.llama_tokenize
    monkeypatch.setattr(llama, "llama_tokenize", lambda *given: (sizes.append(given[2]), real(*given))[1])
    assert vocabulary.encode(end * 500) == [vocabulary.eos] * 500 and set(sizes) == {len(end)}


def test_offsets_become_positions_across_seams_special_tokens_and_pictures(vocabulary):
    end = vocabulary.decode([vocabulary.eos])
    parts, before = [f"aé{end}b", Seam.SEAM, "c", [-1, -1, -1], "d"], ["", "a", "aé", f"aé{end}", f"aé{end}b"]
    offsets = [*map(len, before), len(before[-1]) + 1, len(before[-1]) + 2, len(before[-1]) + 3]
    found = tokenize(vocabulary, Tokenize(parts, False, offsets))
    assert [vocabulary.decode(found.tokens[:position]) for position in found.positions[:5]] == before
    assert [len(found.tokens) - position for position in found.positions[5:]] == [4, 1, 0]
