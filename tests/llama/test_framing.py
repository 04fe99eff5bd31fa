"""The tokens that an encoder reads."""

from functools import partial

from strata_cli.llama import vocabulary
from strata_cli.llama.framing import Framing
from strata_cli.packs.header import read_header


def test_many_user_defined_tokens_are_read_in_stretches_and_give_the_same_tokens(tiny, monkeypatch):
    monkeypatch.setattr(vocabulary, "Vocabulary", partial(Framing, header=read_header(tiny)))
    framing, text, stretches = vocabulary.load_vocabulary([tiny]), "a <think><|im_end|>" * 1000, []
    encode_plain = framing.vocabulary.encode_plain
    monkeypatch.setattr(framing.vocabulary, "encode_plain", lambda part: stretches.append(part) or encode_plain(part))
    assert framing.text(text) == (encode_plain(text), 0)
    assert max(stretch.count("<think>") for stretch in stretches) == 256
