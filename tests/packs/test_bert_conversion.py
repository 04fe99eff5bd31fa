"""A BERT-family checkpoint is converted whole, or refused by name. tests/server/test_encoders.py checks its vectors."""

import gguf
import numpy as np
import pytest

from strata_cli.base.errors import StrataError
from tests.support.encoders import POSITIONS, WIDTH, TinyBert

DENSE = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
REFUSED = [
    ("hidden_act", {"config": {"hidden_act": "relu"}}),
    ("position_embedding_type", {"config": {"position_embedding_type": "relative_key"}}),
    ("TokenClassification", {"config": {"architectures": ["BertForTokenClassification"]}}),
    ("several labels", {"config": {"architectures": ["BertForSequenceClassification"], "num_labels": 3}}),
    ("Dense step", {"modules": DENSE}),
    ("default_prompt_name", {"config_sentence_transformers": {"default_prompt_name": "query"}}),
    ("mean_tokens and max_tokens", {"1_Pooling/config": {"pooling_mode_max_tokens": True}}),
    ("NFKC", {"tokenizer": {"normalizer": {"type": "NFKC"}}}),
    ("post_processor", {"tokenizer": {"post_processor": None}}),
    ("linear.weight", {"tensors": {"linear.weight": np.ones((8, WIDTH))}}),
    ("lacks the tensor blk.1", {"config": {"num_hidden_layers": 2}}),
]


def settings_of(pack):
    return {name: field.contents() for name, field in gguf.GGUFReader(pack.paths("model")[0]).fields.items()}


@pytest.mark.parametrize(("cause", "changes"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_what_would_be_dropped_is_refused_by_name(shelf, tmp_path, cause, changes):
    with pytest.raises(StrataError, match=cause):
        shelf.pack(TinyBert().write(tmp_path / "finder", **changes))


def test_the_pooling_comes_from_the_hub_with_the_rest(shelf, empty_hub):
    empty_hub.files.update(TinyBert("cls_token").files())
    pack = shelf.pack(empty_hub.repository)
    assert (pack.manifest.role, pack.manifest.quant) == ("embedding", "F16")
    assert settings_of(pack)["bert.pooling_type"] == gguf.PoolingType.CLS and not shelf.notices


def test_a_change_of_pooling_is_a_change_of_the_model(shelf, tmp_path):
    shelf.pack(TinyBert().write(tmp_path / "finder"))
    (tmp_path / "finder/1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert settings_of(shelf.pack(tmp_path / "finder"))["bert.pooling_type"] == gguf.PoolingType.CLS


def test_robertas_positions_start_after_its_padding(shelf, tmp_path):
    model = TinyBert()
    pack = shelf.pack(model.write(tmp_path / "finder", config={"model_type": "roberta", "pad_token_id": 1}))
    table = next(t.data for t in gguf.GGUFReader(pack.paths("model")[0]).tensors if t.name == "position_embd.weight")
    assert settings_of(pack)["bert.context_length"] == POSITIONS - 2
    assert np.allclose(table, model.tensors["embeddings.position_embeddings.weight"][2:])


def test_a_reranker_that_needs_segment_types_is_warned_of(shelf, tmp_path):
    types = {"embeddings.token_type_embeddings.weight": np.ones((2, WIDTH))}
    pack = shelf.pack(TinyBert("reranker").write(tmp_path / "judge", config={"type_vocab_size": 2}, tensors=types))
    assert pack.manifest.role == "reranking" and "may rank wrongly" in shelf.notices[0]
