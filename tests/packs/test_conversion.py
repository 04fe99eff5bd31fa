"""A checkpoint is converted whole, or refused by the name of what can't be converted."""

import json

import gguf
import numpy as np
import pytest

from strata_cli.base.errors import StrataError
from tests.support.checkpoints import SIZE, WORDS, checkpoint_bytes, write_checkpoint

TEXT, BOS, EOS = {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<s>"}}, {"SpecialToken": {"id": "</s>"}}
BPE = json.loads(checkpoint_bytes()["tokenizer.json"])["model"]
BYTE_LEVEL = {"model": BPE | {"byte_fallback": False}, "pre_tokenizer": {"type": "ByteLevel"}}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def template(*parts):
    return {"post_processor": {"type": "TemplateProcessing", "single": parts}}


def added(**fields):
    return {"added_tokens_decoder": {len(WORDS): {"content": "<end>", "special": True} | fields}}


REFUSED = [
    ("Lowercase", {"tokenizer": {"normalizer": {"type": "Lowercase"}}}),
    ("NFKC", {"tokenizer": {"normalizer": {"type": "Sequence", "normalizers": [SPACES, {"type": "NFKC"}]}}}),
    ("normalizer Replace", {"tokenizer": {"normalizer": SPACES | {"pattern": {"Regex": " +"}}}}),
    ("NFC", {"tokenizer": BYTE_LEVEL | {"normalizer": {"type": "NFC"}}}),
    ("Digits", {"tokenizer": {"pre_tokenizer": {"type": "Digits", "individual_digits": True}}}),
    ("pre_tokenizer", {"tokenizer": BYTE_LEVEL | {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}}),
    ("decoder WordPiece", {"tokenizer": {"decoder": {"type": "WordPiece"}}}),
    ("RobertaProcessing", {"tokenizer": {"post_processor": {"type": "RobertaProcessing"}}}),
    ("post_processor", {"tokenizer": template(BOS, TEXT, EOS)}),
    ("post_processor", {"tokenizer": template(EOS, TEXT)}),
    ("end_of_word_suffix", {"tokenizer": {"model": BPE | {"end_of_word_suffix": "</w>"}}}),
    ("ignore_merges", {"tokenizer": {"model": BPE | {"ignore_merges": True}}}),
    ("Unigram", {"tokenizer": {"model": {"type": "Unigram"}}}),
    ("add_eos_token", {"tokenizer_config": {"add_eos_token": True}}),
    ("eos_token '<end>'", {"tokenizer_config": {"eos_token": "<end>"}}),
    ("rstrip", {"tokenizer_config": added(rstrip=True)}),
    ("'<far>'", {"added_tokens": {"<far>": 5000}}),
    ("none is the default", {"tokenizer_config": {"chat_template": [{"name": "rag", "template": "x"}]}}),
    ("hidden_act", {"config": {"hidden_act": "gelu"}}),
    ("quantization_config", {"config": {"quantization_config": {"quant_method": "awq"}}}),
    ("partial_rotary_factor", {"config": {"partial_rotary_factor": 0.5}}),
    ("partial_rotary_factor", {"config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}),
    ("yarn", {"config": {"rope_scaling": {"rope_type": "yarn", "factor": 4}}}),
    ("sliding_window", {"config": {"sliding_window": 512}}),
    ("logits_scaling", {"config": {"logits_scaling": 8}}),
    ("auto_map", {"config": {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}}),
    ("SequenceClassification", {"config": {"architectures": ["LlamaForSequenceClassification"]}}),
    ("tie_word_embeddings", {"config": {"tie_word_embeddings": True}}),
    ("lacks the tensor layers.1", {"config": {"num_hidden_layers": 2}}),
    ("lacks the tensor lm_head", {"tensors": {"lm_head.weight": None}}),
    ("q_proj.bias", {"tensors": {"model.layers.0.self_attn.q_proj.bias": np.ones(SIZE)}}),
    ("layers.1.input_layernorm", {"tensors": {"model.layers.1.input_layernorm.weight": np.ones(SIZE)}}),
    ("vision_model", {"tensors": {"model.vision_model.post_layernorm.weight": np.ones(SIZE)}}),
    ("norm.weight: it is", {"tensors": {"model.norm.weight": np.ones(2 * SIZE)}}),
    ("NaN", {"tensors": {"model.norm.weight": np.full(SIZE, np.nan)}}),
    ("LoRA", {"adapter_config": {"peft_type": "LORA"}}),
    ("two sets of weights", {"model.safetensors.index": {"weight_map": {"a": "model-00001-of-00001.safetensors"}}}),
]


@pytest.mark.parametrize(("cause", "changes"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_what_would_be_dropped_is_refused_by_name(shelf, home, tmp_path, cause, changes):
    with pytest.raises(StrataError, match=cause):
        shelf.pack(write_checkpoint(tmp_path / "tuned", **changes))
    assert not shelf.store.names() and not (home / "staging").exists()


def test_tokens_and_templates_come_from_every_file_that_has_them(shelf, tmp_path):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    folder = write_checkpoint(
        tmp_path / "tuned",
        tokenizer=template(BOS, TEXT) | {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}},
        tokenizer_config=added() | {"chat_template": templates},
        added_tokens={"<extra>": len(WORDS) + 1},
        special_tokens_map={"unk_token": {"content": "<unk>"}},
        generation_config={"eos_token_id": [2, 0, 1, len(WORDS)]},
    )
    pack = shelf.pack(folder)
    fields = {name: field.contents() for name, field in gguf.GGUFReader(pack.paths("model")[0]).fields.items()}
    assert fields["tokenizer.ggml.tokens"][len(WORDS) :][:2] == ["<end>", "<extra>"]
    assert fields["tokenizer.ggml.token_type"][len(WORDS)] == gguf.TokenType.CONTROL
    assert fields["tokenizer.ggml.add_bos_token"] and fields["tokenizer.ggml.add_space_prefix"]
    assert fields["tokenizer.ggml.unknown_token_id"] == 0
    assert (fields["tokenizer.chat_template"], fields["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
    assert pack.manifest.end_tokens == (2, 0, 1, len(WORDS))


def test_shards_count_towards_the_size_whatever_the_index_calls_them(shelf, tmp_path):
    folder = write_checkpoint(tmp_path / "tuned")
    size = shelf.packer.find(str(folder)).size
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part-1.safetensors"}}))
    assert shelf.packer.find(str(folder)).size == size > 0
