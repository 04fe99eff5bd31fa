"""A BERT of one layer with random weights, as transformers saves it, and what it computes, in numpy."""

import json
import string

import numpy as np

from tests.support.checkpoints import safetensors_bytes

WIDTH, POSITIONS = 64, 48
LETTERS = string.ascii_lowercase + "\u1112\u1161\u11ab" + "का"  # with the letters of 한, and a Hindi letter and vowel
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
CLS, SEP = 2, 3
_LAYER = "encoder.layer.0."
_PRODUCTS = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
_NORMS = ("embeddings.LayerNorm", f"{_LAYER}attention.output.LayerNorm", f"{_LAYER}output.LayerNorm")


def spelled(text):
    """A token a letter."""
    return [PIECES.index("##" * bool(n) + letter) for word in text.split() for n, letter in enumerate(word)]


def framed(text):
    return [CLS, *spelled(text), SEP]


def unit(vector):
    return vector / np.linalg.norm(vector)


class TinyBert:
    """`kind` is how it pools, "mean_tokens" or "cls_token", or else "reranker"."""

    def __init__(self, kind="mean_tokens", seed=0):
        self.kind, rng = kind, np.random.default_rng(seed)
        products = [_LAYER + name for name in (*_PRODUCTS, "intermediate.dense", "output.dense")] + ["pooler.dense"]
        rows = dict.fromkeys(products, WIDTH) | ({"classifier": 1} if kind == "reranker" else {})
        tables = {"word": len(PIECES), "position": POSITIONS, "token_type": 1}
        self.tensors = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in tables.items()}
        for name, count in rows.items():
            self.tensors |= {f"{name}.weight": (count, WIDTH), f"{name}.bias": (count,)}
        self.tensors = {name: rng.normal(0, 0.2, shape) for name, shape in self.tensors.items()}
        for name in _NORMS:
            self.tensors |= {f"{name}.weight": rng.normal(1, 0.1, WIDTH), f"{name}.bias": rng.normal(0, 0.1, WIDTH)}

    def files(self, tensors=None, **changes):
        """By path. `tensors` are added. Each other argument is laid over the JSON of its name."""
        reranks = self.kind == "reranker"
        config = {
            "model_type": "bert", "architectures": ["BertForSequenceClassification" if reranks else "BertModel"],
            "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1,
            "vocab_size": len(PIECES), "max_position_embeddings": POSITIONS, "type_vocab_size": 1, "num_labels": 1,
        }  # fmt: skip
        vocabulary = {piece: number for number, piece in enumerate(PIECES)}
        tokenizer = {
            "model": {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "vocab": vocabulary},
            "added_tokens": [{"id": number, "content": PIECES[number], "special": True} for number in range(4)],
            "normalizer": {"type": "BertNormalizer", "lowercase": True},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]},
        }
        settings = {"config": config, "tokenizer": tokenizer}
        if not reranks:
            settings["1_Pooling/config"] = {f"pooling_mode_{self.kind}": True, "pooling_mode_max_tokens": False}
        settings |= {name: settings[name] | change if name in settings else change for name, change in changes.items()}
        files = {f"{name}.json": json.dumps(value).encode() for name, value in settings.items()}
        return files | {"model.safetensors": safetensors_bytes(self.tensors | (tensors or {}))}

    def write(self, folder, **changes):
        for name, data in self.files(**changes).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def _through(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]

    def _norm(self, name, x):
        scaled = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return scaled * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"]

    def _states(self, tokens):
        words, places, types = (
            self.tensors[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        x = self._norm(_NORMS[0], words[tokens] + places[: len(tokens)] + types[0])
        queries, keys, values = (self._through(_LAYER + name, x) for name in _PRODUCTS[:3])
        shares = np.exp(queries @ keys.T / WIDTH**0.5)
        attended = shares / shares.sum(1, keepdims=True) @ values
        x = self._norm(_NORMS[1], x + self._through(_LAYER + _PRODUCTS[3], attended))
        up = self._through(f"{_LAYER}intermediate.dense", x)
        gelu = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
        return self._norm(_NORMS[2], x + self._through(f"{_LAYER}output.dense", gelu))

    def vector(self, text):
        states = self._states(framed(text))
        return unit(states.mean(0) if self.kind == "mean_tokens" else states[0])

    def score(self, query, document):
        first = self._states([*framed(query), *spelled(document), SEP])[0]
        return float(self._through("classifier", np.tanh(self._through("pooler.dense", first)))[0])
