"""Tiny GGUF files of the architectures whose real weights are too large to test with.

With random weights they write noise. With `chain`, they write CHAIN round and round, and their MTP head knows it.
"""

import string

import gguf
import numpy as np

HIDDEN, EXPERTS, USED, WIDTH, LAYERS, HEAD = 256, 8, 2, 64, 4, 64
STREAMS, RANK, STATE, STATE_HEADS = 2, 32, 32, 4
CHAIN = string.ascii_letters + string.digits

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING_CHATML = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
_USER_DEFINED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def byte_tokens():
    """GPT-2's spelling of each byte, in order."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]


class Builder:
    def __init__(self, architecture, chain, expert_type, window=16):
        self.window = window
        self.architecture, self.chain, self.expert_type = architecture, chain, expert_type
        self.rng = np.random.default_rng(1)
        self.tensors = {}
        self.control = _CONTROL + _HARMONY * (architecture == "gpt-oss")
        self.tokens = [*byte_tokens(), "ÿÿ", *self.control, *_USER_DEFINED]

    def noise(self, name, *shape, gain=1.0):
        self.tensors[name] = (self.rng.standard_normal(shape) * gain / np.sqrt(shape[-1])).astype(np.float32)

    def ones(self, name, size):
        self.tensors[name] = np.ones(size, np.float32)

    @property
    def gain(self):
        """Of whatever writes to the residual stream."""
        return 0.01 if self.chain else 0.4

    def embeddings(self):
        self.noise("token_embd.weight", len(self.tokens), HIDDEN, gain=16)
        self.noise("output.weight", len(self.tokens), HIDDEN, gain=3)
        self.tensors["output.weight"][256:] = 0  # no end token ever wins
        if self.chain:
            places = [max(CHAIN.find(chr(token)), 0) if token < 128 else 0 for token in range(len(self.tokens))]
            self.tensors["token_embd.weight"] = 16 * np.eye(HIDDEN, dtype=np.float32)[places]
            self.tensors["output.weight"][:] = 0
            for place in range(len(CHAIN)):
                self.tensors["output.weight"][ord(CHAIN[(place + 1) % len(CHAIN)]), place] = 2

    def mixer(self, name):
        self.ones(f"{name}_norm.weight", STREAMS * HIDDEN)
        self.noise(f"{name}_down.weight", RANK, STREAMS * HIDDEN)
        self.noise(f"{name}_up.weight", STREAMS * HIDDEN, RANK, gain=self.gain)

    def norms(self, block):
        if self.architecture == "qwen4exp":
            for name in ("hc_attn", "hc_ffn"):
                self.mixer(f"{block}.{name}")
                self.noise(f"{block}.{name}_inject.weight", STREAMS, STREAMS * HIDDEN)
        else:
            self.ones(f"{block}.attn_norm.weight", HIDDEN)
            self.ones(f"{block}.post_attention_norm.weight", HIDDEN)

    def attention(self, block):
        qwen = self.architecture != "gpt-oss"
        for name, rows in (("q", 4 * HEAD * (2 if qwen else 1)), ("k", 2 * HEAD), ("v", 2 * HEAD)):
            self.noise(f"{block}.attn_{name}.weight", rows, HIDDEN)
        self.noise(f"{block}.attn_output.weight", HIDDEN, 4 * HEAD, gain=4 * self.gain)
        if qwen:
            self.ones(f"{block}.attn_q_norm.weight", HEAD)
            self.ones(f"{block}.attn_k_norm.weight", HEAD)
        else:
            self.noise(f"{block}.attn_output.bias", HIDDEN, gain=self.gain)
            self.noise(f"{block}.attn_sinks.weight", 4)
        for name, heads in (("q", 2), ("k", 1)) if self.architecture == "qwen4exp" else ():
            self.noise(f"{block}.indexer.{name}_proj.weight", heads * HEAD, HIDDEN)
            self.ones(f"{block}.indexer.{name}_norm.weight", HEAD)

    def delta_net(self, block):
        channels, inner = STATE * (2 * 2 + STATE_HEADS), STATE * STATE_HEADS
        for name, rows in (
            ("attn_qkv", channels),
            ("attn_gate", inner),
            ("ssm_beta", STATE_HEADS),
            ("ssm_alpha", STATE_HEADS),
        ):
            self.noise(f"{block}.{name}.weight", rows, HIDDEN)
        self.noise(f"{block}.ssm_conv1d.weight", channels, 4)
        self.noise(f"{block}.ssm_dt.bias", STATE_HEADS)
        self.tensors[f"{block}.ssm_a"] = np.full(STATE_HEADS, -0.05, np.float32)
        self.ones(f"{block}.ssm_norm.weight", STATE)
        self.noise(f"{block}.ssm_out.weight", HIDDEN, inner, gain=self.gain)

    def experts(self, block):
        self.noise(f"{block}.ffn_gate_inp.weight", EXPERTS, HIDDEN, gain=4)
        merged = self.architecture == "qwen35moe"  # so that both ways of storing gate and up are tested
        for name in ("gate_up",) if merged else ("gate", "up"):
            self.noise(f"{block}.ffn_{name}_exps.weight", EXPERTS, WIDTH * (1 + merged), HIDDEN)
        self.noise(f"{block}.ffn_down_exps.weight", EXPERTS, HIDDEN, WIDTH, gain=self.gain)
        if self.architecture == "gpt-oss":
            self.noise(f"{block}.ffn_gate_inp.bias", EXPERTS)
            for name, size in (("gate", WIDTH), ("up", WIDTH), ("down", HIDDEN)):
                self.noise(f"{block}.ffn_{name}_exps.bias", EXPERTS, size, gain=8 * self.gain)
            return
        self.noise(f"{block}.ffn_gate_inp_shexp.weight", HIDDEN)
        self.noise(f"{block}.ffn_gate_shexp.weight", WIDTH, HIDDEN)
        self.noise(f"{block}.ffn_up_shexp.weight", WIDTH, HIDDEN)
        self.noise(f"{block}.ffn_down_shexp.weight", HIDDEN, WIDTH, gain=self.gain)

    def ngram_table(self):
        self.noise("blk.2.ple_key.weight", STREAMS * HIDDEN, HIDDEN)
        self.noise("blk.2.ple_value.weight", HIDDEN, HIDDEN, gain=self.gain)
        for name in ("key", "query", "conv"):
            self.ones(f"blk.2.ple_norm_{name}.weight", STREAMS * HIDDEN)
        self.noise("blk.2.ple_conv1d.weight", STREAMS * HIDDEN, 4, gain=self.gain)
        self.noise("per_layer_token_embd.weight", 4 * 101, HIDDEN // 4, gain=8)

    def trunk(self):
        if self.architecture == "qwen4exp":
            self.mixer("output_hc")
        else:
            self.ones("output_norm.weight", HIDDEN)
        for layer in range(LAYERS):
            self.norms(f"blk.{layer}")
            (self.attention if self.architecture == "gpt-oss" or layer % 2 else self.delta_net)(f"blk.{layer}")
            self.experts(f"blk.{layer}")

    def head(self, trusts):
        """It sees a token and the hidden state before it. Either tells it the next, and `trusts` counts more."""
        block = f"blk.{LAYERS}"
        self.norms(block)
        self.attention(block)
        self.experts(block)
        self.ones(f"{block}.nextn.enorm.weight", HIDDEN)
        self.ones(f"{block}.nextn.hnorm.weight", HIDDEN * (STREAMS if self.architecture == "qwen4exp" else 1))
        if self.architecture == "qwen4exp":
            self.mixer(f"{block}.nextn.hc_head")
        step = np.zeros((HIDDEN, HIDDEN), np.float32)
        step[: len(CHAIN), : len(CHAIN)] = np.roll(np.eye(len(CHAIN)), 1, axis=0)
        token_weight, hidden_weight = (0.3, 1) if trusts == "hidden" else (1, 0.3)
        self.tensors[f"{block}.nextn.eh_proj.weight"] = np.hstack(
            [token_weight * np.eye(HIDDEN), hidden_weight * step]
        ).astype(np.float32)

    def settings(self, with_head):
        numbers = {
            "context_length": 4096, "embedding_length": HIDDEN, "block_count": LAYERS + with_head,
            "feed_forward_length": WIDTH, "expert_feed_forward_length": WIDTH, "expert_count": EXPERTS,
            "expert_used_count": USED, "attention.head_count": 4, "attention.head_count_kv": 2,
            "attention.key_length": HEAD, "attention.value_length": HEAD, "rope.dimension_count": HEAD,
        }  # fmt: skip
        if self.architecture == "gpt-oss":
            return numbers | {"attention.sliding_window": self.window}
        numbers |= {
            "ssm.conv_kernel": 4, "ssm.inner_size": STATE * STATE_HEADS, "ssm.state_size": STATE,
            "ssm.time_step_rank": STATE_HEADS, "ssm.group_count": 2, "full_attention_interval": 2,
            "expert_shared_feed_forward_length": WIDTH, "nextn_predict_layers": int(with_head),
            "rope.dimension_sections": [11, 11, 10, 0],
        }  # fmt: skip
        if self.architecture == "qwen35moe":
            return numbers
        numbers |= {
            "hyper_connection.count": STREAMS, "hyper_connection.low_rank": RANK, "attention.indexer.head_count": 2,
            "attention.indexer.key_length": HEAD, "attention.indexer.top_k": 256,
            "attention.compress_ratios": [0, 4] * (LAYERS // 2) + [4] * with_head,
        }  # fmt: skip
        ngram_table = {
            "ple.layers": [2], "ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4,
            "ple.eos_token_id": 257, "embedding_length_per_layer_input": HIDDEN // 4,
        }  # fmt: skip
        return numbers if with_head else numbers | ngram_table

    def save(self, path, template, with_head, shard_before=None):
        names = list(self.tensors)
        writer = gguf.GGUFWriter(
            path, self.architecture, split_max_tensors=names.index(shard_before) if shard_before else 0
        )
        for key, value in self.settings(with_head).items():
            add = {list: writer.add_array, int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
            add[type(value)](f"{self.architecture}.{key}", value)
        hashing = {
            "layer_multipliers": [7, 1009, 100_003],
            "head_offsets": [0, 101, 202, 303],
            "head_vocab_sizes": [101] * 4,
        }
        for key, values in hashing.items() if "per_layer_token_embd.weight" in names else ():
            writer.add_key_value(f"qwen4exp.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(self.tokens)
        writer.add_token_merges(["ÿ ÿ"])
        writer.add_token_types([1] * 257 + [3] * len(self.control) + [4] * len(_USER_DEFINED))
        writer.add_bos_token_id(257)
        writer.add_eos_token_id(self.tokens.index("<|return|>" if self.architecture == "gpt-oss" else "<|im_end|>"))
        writer.add_add_bos_token(False)
        writer.add_chat_template(template)
        for name, values in self.tensors.items():
            kind = self.expert_type if name.endswith("_exps.weight") else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def write_tiny(folder, architecture, *, chain=False, trusts="hidden", template=CHATML, window=16):
    """Returns the model's file, and its MTP head's if that is separate. Each is laid out as its publisher does it."""
    kinds = gguf.GGMLQuantizationType
    builder = Builder(architecture, chain, kinds.MXFP4 if architecture == "gpt-oss" else kinds.Q8_0, window)
    builder.embeddings()
    shared = dict(builder.tensors)
    builder.trunk()
    path = folder / f"{architecture}.gguf"
    if architecture == "gpt-oss":
        return builder.save(path, template, with_head=False), None
    if architecture == "qwen35moe":
        builder.head(trusts)
        return builder.save(path, template, with_head=True), None
    builder.ngram_table()
    model = builder.save(path, template, with_head=False, shard_before="per_layer_token_embd.weight")
    builder.tensors = shared
    builder.head(trusts)
    return model, builder.save(folder / "mtp-qwen4exp.gguf", template, with_head=True)
