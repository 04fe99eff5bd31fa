"""Headers built field by field, so that damage reaches past the first checks."""

import struct
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.base.sampling import default_sampling
from strata_cli.packs.header import TYPES, IncompleteHeaderError, LongArray, MalformedHeaderError, parse_header
from strata_cli.planning.shape import model_shape

KEYS = [
    *("general.alignment", "general.architecture", "general.sampling.top_k", "general.sampling.temp", "é\0"),
    *("tokenizer.ggml.tokens", "m.block_count", "m.nextn_predict_layers", "m.embedding_length", "m.expert_count"),
    *("m.attention.head_count", "m.attention.head_count_kv", "m.attention.sliding_window", "m.kda.head_dim"),
    *("m.attention.sliding_window_pattern", "m.expert_used_count", "m.ssm.inner_size", "m.context_length"),
]
NAMES = ["token_embd.weight", "blk.0.ffn_up_exps.weight", "blk.1.ssm_a", "blk.1.nextn.eh_proj.weight", "blk.9999.x", ""]
SCALARS = {
    (0, "B"): st.integers(0, 3),
    (4, "I"): st.sampled_from([0, 1, 2, 64, 513, 2**32 - 1]),
    (6, "f"): st.sampled_from([0.5, -1.0, float("inf")]),
    (7, "?"): st.booleans(),
    (10, "Q"): st.sampled_from([2**63, 2**64 - 1]),
    (11, "q"): st.sampled_from([-1, -(2**63)]),
}


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


@st.composite
def values(draw):
    """What the reader should give, and the bytes."""
    form, (kind, code) = draw(st.integers(0, 5)), draw(st.sampled_from(list(SCALARS)))
    items = draw(st.lists(SCALARS[kind, code], min_size=form > 2, max_size=3))
    if form == 0:
        return "m", struct.pack("<I", 8) + text("m")
    if form == 1:
        return LongArray(len(items)), struct.pack("<IIQ", 9, 8, len(items)) + b"".join(text(str(i)) for i in items)
    if form == 2:
        return tuple(items), struct.pack(f"<IIQ{len(items)}{code}", 9, kind, len(items), *items)
    return items[0], struct.pack(f"<I{code}", kind, items[0])


SETTINGS = st.dictionaries(st.sampled_from(KEYS), values(), max_size=8)
SHAPES = st.lists(st.sampled_from([0, 256, 256, 512, 2**20]), min_size=1, max_size=3)
TENSORS = st.dictionaries(st.sampled_from(NAMES), st.tuples(SHAPES, st.sampled_from(list(TYPES))), max_size=3)
PATCHES = st.lists(st.tuples(st.integers(4, 999), st.binary(min_size=1, max_size=8)), max_size=2)
USUAL = {
    "general.architecture": ("m", struct.pack("<I", 8) + text("m")),
    "m.block_count": (2, struct.pack("<II", 4, 2)),
}


def written(entries, tensors):
    data = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(entries))
    data += b"".join(text(key) + value for key, (_, value) in entries.items())
    for name, (shape, kind) in tensors.items():
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)
    return data


@settings(max_examples=100)
@given(SETTINGS, TENSORS, st.integers(0, 999))
def test_a_header_is_read_back_exactly_and_any_part_of_it_is_incomplete(entries, tensors, cut):
    entries.pop("general.alignment", None)
    header = parse_header(data := written(entries, tensors))
    assert header.metadata == {key: value for key, (value, _) in entries.items()}
    assert {tensor.name: list(tensor.shape) for tensor in header.tensors} == {n: s for n, (s, _) in tensors.items()}
    assert header.data_start % 32 == 0 and 0 <= header.data_start - len(data) < 32
    with pytest.raises(IncompleteHeaderError):
        parse_header(data[: cut % len(data)])


@pytest.mark.slow
@given(SETTINGS, TENSORS, PATCHES)
@example(
    {"m.attention.head_count": (-1, struct.pack("<Iq", 11, -1)), "m.embedding_length": USUAL["m.block_count"]}, {}, []
)
def test_settings_of_any_type_give_sizes_that_make_sense_or_a_clear_error(entries, tensors, patches):
    data = bytearray(written(USUAL | entries, tensors))
    for place, patch in patches:
        data[place : place + len(patch)] = patch
    with suppress(IncompleteHeaderError, MalformedHeaderError, StrataError):
        header = parse_header(bytes(data))
        shape = model_shape([header], header if len(patches) == 1 else None)
        assert default_sampling(EngineOptions(), header.metadata, {})
        assert header.file_size >= 0 and shape.bytes_per_token >= 0
        assert all(layer.kv_values >= 0 and layer.state_bytes >= 0 for layer in shape.layers)
