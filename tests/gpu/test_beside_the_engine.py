"""A LoRA and an embedding model on the stand-in for CUDA, against what the CPU computes."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import gpu_scenes
from tests.support.adapters import RANK, write_adapter
from tests.support.encoders import TinyBert
from tests.support.engines import spec_of
from tests.support.gpu_scenes import on_gpu, play
from tests.support.program import serving, succeeds
from tests.support.tiny import LAYERS

pytestmark = pytest.mark.slow

SIZES = (40, 1, 1, 1, 4)


def write_lora(path, model, endings):
    """A random adapter for the model's tensors whose names end so. It leaves the MTP head alone."""
    random, halves = np.random.default_rng(0), {}
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.endswith(endings) and not tensor.name.startswith(f"blk.{LAYERS}."):
            *experts, rows, columns = tensor.shape[::-1].tolist()
            halves[f"{tensor.name}.lora_a"] = random.normal(0, 0.1, (*experts, RANK, columns))
            halves[f"{tensor.name}.lora_b"] = random.normal(0, 0.1, (*experts, rows, RANK))
    return write_adapter(path, halves, "qwen35moe")


def logits(found):
    return np.concatenate(found.logits)


@pytest.mark.parametrize(
    ("endings", "engine"),
    [(("attn_q.weight", "attn_output.weight"), "strata"), (("_exps.weight",), "llama")],
    ids=["on attention", "on the experts"],
)
def test_a_lora_changes_the_logits_as_it_does_on_the_cpu(noise, tmp_path, request, endings, engine):
    lora, options = write_lora(tmp_path / "lora.gguf", noise, endings), {"max_context": 256, "spec": 0}
    plain = play(gpu_scenes.steps, spec_of(noise, **options), SIZES)
    expected = play(gpu_scenes.steps, spec_of(noise, lora=lora, **options), SIZES)
    request.getfixturevalue("gpu")
    found = play(gpu_scenes.steps, on_gpu(noise, lora=lora, pcie_frac=0.5, **options), SIZES)
    assert found.info.plan.expert_engine == engine
    assert any("the LoRA changes the experts" in notice for notice in found.info.notices) == (engine == "llama")
    error, effect = (np.abs(logits(other) - logits(expected)).mean() for other in (found, plain))
    assert error < 0.1 * effect


def test_an_embedding_model_runs_on_the_card_beside_the_engine(gpu, tiny, tmp_path):
    finder, texts = TinyBert(), ["a note about the harbour", "tea"]
    succeeds("pack", finder.write(tmp_path / "finder"), "--name", "finder")
    flags = ("--expert-engine", "strata", "--expert-cache", 1, "--max-context", 512, "--threads", 1)
    with serving(tiny, *flags, "--encoder-device", "gpu") as server:
        reply = server.ok("/v1/embeddings", model="finder", input=texts)
        assert server.ok("/v1/completions", prompt="abc", max_tokens=4)["choices"][0]["text"] == "defg"
        (process,) = server.encoder_processes()
    assert np.allclose([item["embedding"] for item in reply["data"]], list(map(finder.vector, texts)), atol=5e-3)
    report = Path(os.environ["STUB_CUDA_REPORTS"], f"{process.pid}.names")
    counters = dict(zip(report.read_text().split(), np.fromfile(report.with_suffix(".counters"), "i8"), strict=True))
    assert counters["peak_vram"] > 0
