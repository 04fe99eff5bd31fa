"""A model under a LoRA computes what the model with the adapter merged into it does."""

import gguf
import numpy as np
import pytest

from strata_cli.base.errors import StrataError
from strata_cli.engine.kv.identity import state_key
from tests.support.adapters import ALPHA, RANK, write_adapter
from tests.support.engines import spec_of
from tests.support.logits import logits_of_each
from tests.support.tiny import CHATML, Builder

SCALE = 0.5
CHANGED = ("attn_q.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model, its adapter, and the two merged."""
    folder, rng = tmp_path_factory.mktemp("lora"), np.random.default_rng(0)
    builder, halves = Builder("gpt-oss", False, gguf.GGMLQuantizationType.F32), {}
    builder.embeddings()
    builder.trunk()
    base = builder.save(folder / "base.gguf", CHATML, with_head=False)
    for name, weights in builder.tensors.items():
        if name.endswith(CHANGED):
            *experts, rows, columns = weights.shape
            down, up = rng.normal(0, 0.1, (*experts, RANK, columns)), rng.normal(0, 0.1, (*experts, rows, RANK))
            halves |= {f"{name}.lora_a": down, f"{name}.lora_b": up}
            weights += SCALE * ALPHA / RANK * up @ down  # noqa: PLW2901
    merged = builder.save(folder / "merged.gguf", CHATML, with_head=False)
    return base, write_adapter(folder / "adapter.gguf", halves), merged


@pytest.mark.parametrize("options", [{}, {"ram_budget_gib": 0.003}], ids=["in RAM", "with a disk tier"])
def test_its_logits_are_the_merged_models(files, options):
    base, adapter, merged = files
    specs = [
        spec_of(base, lora=adapter.with_name(f"{adapter.name}:{SCALE}"), **options),
        spec_of(merged),
        spec_of(base),
    ]
    adapted, expected, plain = (
        each[0] for each in logits_of_each(specs, "The harbour and its boats, at dawn.", [20, 1])
    )
    assert np.abs(adapted - expected).max() < 0.02 * np.abs(plain - expected).max()


def test_the_file_and_the_scale_are_part_of_the_prefix_caches_key(files, tmp_path):
    base, adapter, _ = files
    other = write_adapter(tmp_path / "other.gguf", {"blk.0.attn_q.weight.lora_a": np.ones((RANK, 256))})
    choices = (None, adapter, adapter.with_name(f"{adapter.name}:0.5"), other)
    assert len({state_key(spec_of(base, lora=each), 256, with_head=False) for each in choices}) == 4


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("a.gguf:half", {}, "can't be 'half'"),
        ("a.gguf:nan", {}, "can't be 'nan'"),
        ("b.gguf", {}, "Can't read"),
        ("a.gguf", {"architecture": "llama"}, "is for a llama model"),
        ("a.gguf", {"kind": "control"}, "not a LoRA"),
        ("a.gguf", {}, "changes blk.9.attn_q.weight"),
    ],
)
def test_a_wrong_adapter_is_refused_before_the_model_is_loaded(files, tmp_path, name, arguments, words):
    write_adapter(tmp_path / "a.gguf", {"blk.9.attn_q.weight.lora_a": np.ones((RANK, 256))}, **arguments)
    with pytest.raises(StrataError, match=words):
        spec_of(files[0], lora=tmp_path / name)
