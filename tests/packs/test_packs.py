import json
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest

from strata_cli.packs.convert.language_model import _rope_divisors
from strata_cli.packs.header import read_header
from tests.support.engines import complete, load, turn
from tests.support.program import eventually, fails, is_gone, start, strata, succeeds

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_a_users_gguf_is_referred_to_and_outlives_its_pack(home, tiny, tmp_path):
    own = shutil.copy(tiny, tmp_path / "My Model [v2].gguf")
    assert succeeds("pack", own).stdout == succeeds("pack", own).stdout == "my-model-v2\n"
    assert [path.name for path in (home / "packs/my-model-v2").iterdir()] == ["pack.json"]
    assert "My Model [v2].gguf" in succeeds("models", env={"COLUMNS": "400"}).stdout
    own.rename(tmp_path / "elsewhere")
    assert f"{own}, which has been moved" in fails("chat", "my-model-v2", "-p", "Hi")
    (tmp_path / "elsewhere").rename(own)
    (home / "packs/my-model-v2/notes.txt").write_text("mine")
    assert "notes.txt" in succeeds("models", "remove", "my-model-v2").stderr
    assert own.read_bytes() == tiny.read_bytes() and (home / "packs/my-model-v2/notes.txt").exists()


def test_format_1_opens_and_a_newer_or_damaged_manifest_is_explained(home, tiny):
    (folder := home / "packs/old").mkdir(parents=True)
    files = [{"role": "model", "path": str(tiny), "size": tiny.stat().st_size, "sha256": None}]
    manifest = {
        "format": 1,
        "source": str(tiny),
        "revision": None,
        "quant": None,
        "architecture": "qwen35moe",
        "files": files,
    }
    (folder / "pack.json").write_text(json.dumps(manifest))
    assert succeeds("models", "verify").stdout.startswith("old: not verified")
    (folder / "pack.json").write_text(json.dumps(manifest | {"format": 2}))
    assert "newer Strata" in fails("chat", "old", "-p", "Hi")
    (folder / "pack.json").write_text("{")
    assert "is damaged" in strata("models").stderr
    succeeds("models", "remove", "old")
    assert not folder.exists()


def test_names_are_checked_and_never_overwritten(home, tiny, smol):
    assert "can't be a pack's name" in fails("pack", tiny, "--name", "../up")
    assert succeeds("pack", tiny, "--name", "Mine").stdout == "mine\n"
    assert "is taken" in fails("pack", smol, "--name", "mine")
    assert "Did you mean mine?" in fails("chat", "mime", "-p", "Hi")


@pytest.mark.parametrize("stage", ["f16.gguf", "model.gguf"])
def test_ctrl_c_leaves_no_half_made_pack_and_no_process(home, safetensors, stage):
    process = start("pack", safetensors(SMOL), "--quant", "IQ3_S")
    eventually((home / "staging" / stage).exists)
    children = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=10)[1] and process.returncode == 130
    assert not list(home.glob("packs/*")) and not (home / "staging").exists()
    assert all(is_gone(child.pid) for child in children)


@pytest.fixture
def checkpoint(safetensors, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    for path in safetensors(SMOL).iterdir():
        if path.suffix == ".json" or sys.platform == "win32":  # where a link needs a privilege
            shutil.copyfile(path, folder / path.name)
        else:
            (folder / path.name).symlink_to(path)
    return folder


def change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_explains_what_cannot_be_converted(home, checkpoint):
    assert "Choose one of: F16" in fails("pack", checkpoint, "--quant", "Q9")
    weights = (checkpoint / "model.safetensors").read_bytes()[: 10**6]
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors").write_bytes(weights)
    assert "truncated" in fails("pack", checkpoint)
    change(checkpoint / "config.json", model_type="mamba")
    assert "search huggingface.co for the model's name and GGUF" in fails("pack", checkpoint)
    assert not list(home.glob("packs/*"))


def test_a_conversion_tokenizes_and_predicts_as_the_original_does(packed, safetensors):
    """The expected values are from transformers, in float32."""
    with load(packed(safetensors(SMOL), "--quant", "f16")) as model:
        assert model.engine.tokenize(["Hello, world!"]) == [19556, 28, 905, 17]
        top = complete(model, "The capital of France is", max_tokens=1).scores[0].top[:2]
    assert [(c.piece, c.logprob) for c in top] == [
        (b" Paris", pytest.approx(-0.756, abs=0.02)),
        (b" the", pytest.approx(-1.325, abs=0.02)),
    ]


def test_converts_a_sentencepiece_vocabulary_and_llama_3_rope(checkpoint, packed):
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁a", "▁ab"]
    tokenizer = {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {w: n for n, w in enumerate(words)},
            "merges": ["a b", "▁ a", "▁ ab"],
        },
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend"}]},
        "added_tokens": [{"id": n, "content": words[n], "special": True} for n in range(3)],
    }
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = "{{ bos_token }}{{ messages[0].content }}"
    change(
        checkpoint / "tokenizer_config.json",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        add_bos_token=True,
        chat_template=template,
        added_tokens_decoder={},
    )
    rope = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }
    change(checkpoint / "config.json", rope_scaling=rope)
    (checkpoint / "special_tokens_map.json").unlink(missing_ok=True)
    path = packed(checkpoint, "--quant", "F16")
    assert "rope_freqs.weight" in [tensor.name for tensor in read_header(path).tensors]
    divisors = _rope_divisors(rope | {"rope_theta": 500_000}, 128)
    assert (divisors[0], divisors[-1]) == (1, 8) and (np.diff(divisors) >= 0).all()

    with load(path) as model:
        assert [words[token] for token in model.engine.tokenize(["ab b"])] == ["<s>", "▁ab", "▁", "b"]
        prompt = model.prepare(turn("a</s>b")).prompt
        assert prompt.count(1) == 1 and 2 not in prompt, "one BOS, and no end token from the text"
        assert model.engine.detokenize(prompt[1:]) == "a</s>b"
