import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_cli.base.errors import StrataError
from strata_cli.packs.header import (
    TYPES,
    IncompleteHeaderError,
    LongArray,
    MalformedHeaderError,
    parse_header,
    read_header,
)
from strata_cli.packs.shards import find_model_file, open_shards
from strata_cli.planning.shape import model_shape


def write(path, architecture="llama", tensors=3, per_shard=0, words=5, prefix="blk"):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
    writer.add_block_count(3)
    writer.add_head_count_kv([2, 0, 2])
    writer.add_token_list([f"word{number}" for number in range(words)])
    for number in range(tensors):
        writer.add_tensor(
            f"{prefix}.{number}.attn_q.weight", np.zeros((2, 18), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_0
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sample") / "m.gguf")[0].read_bytes()


def test_reads_settings_and_tensors_and_only_counts_a_large_vocabulary(tmp_path):
    header = read_header(write(tmp_path / "m.gguf", words=250_000)[0])
    assert header.metadata["tokenizer.ggml.tokens"] == LongArray(250_000)
    assert (header.architecture, header.number("{}.block_count"), header.number("{}.attention.head_count_kv")) == (
        "llama",
        3,
        2,
    )
    assert [(tensor.shape, tensor.type, tensor.size) for tensor in header.tensors] == [((32, 2), "Q4_0", 36)] * 3


def test_type_sizes_are_ggmls():
    import ctypes

    from strata_cli.llama.library import Library

    call = Library().call
    for number, (name, weights, size) in TYPES.items():
        assert call("ggml_type_name", ctypes.c_char_p, number).decode().upper() == name
        assert (call("ggml_blck_size", ctypes.c_int64, number), call("ggml_type_size", ctypes.c_size_t, number)) == (
            weights,
            size,
        )


EXTREMES = [struct.pack("<Q", value) for value in (0, 1, 9, 2**16, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)]


@given(
    st.lists(st.tuples(st.integers(0, 500), st.sampled_from(EXTREMES) | st.binary(max_size=8)), max_size=4),
    st.integers(0, 2000),
)
def test_damage_gives_an_error_and_never_a_crash_or_a_large_allocation(sample, patches, length):
    data = bytearray(sample)
    for position, patch in patches:
        data[position : position + len(patch)] = patch
    tracemalloc.start()
    try:
        model_shape([parse_header(bytes(data[:length]))])
    except (IncompleteHeaderError, MalformedHeaderError, StrataError):
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:12", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "saved web page"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF\x03\0\0\0", "ends inside its header"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims more than"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
    ],
)
def test_says_what_a_wrong_file_is(tmp_path, content, words):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(StrataError, match=words):
        open_shards(tmp_path / "m.gguf")


def test_recognises_a_projector_and_pieces(tmp_path):
    with pytest.raises(StrataError, match="--mmproj"):
        open_shards(write(tmp_path / "eyes.gguf", "clip")[0])
    (tmp_path / "eyes.gguf").rename(tmp_path / "m.gguf.part1of2")
    with pytest.raises(StrataError, match=r"cat m.gguf.part1of2 m.gguf.part2of2 > m.gguf"):
        open_shards(find_model_file(tmp_path))


def test_any_shard_or_the_folder_opens_the_set(tmp_path):
    paths = write(tmp_path / "m.gguf", per_shard=1)
    write(tmp_path / "mmproj-F16.gguf", "clip")
    for path in (*paths, find_model_file(tmp_path)):
        assert list(open_shards(path).paths) == paths
    write(tmp_path / "other.gguf")
    with pytest.raises(StrataError, match="several models"):
        find_model_file(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "truncated", "named as 2 of 3", "different model"])
def test_names_the_bad_shard(tmp_path, damage):
    first, second, third = write(tmp_path / "m.gguf", per_shard=1)
    if damage == "missing":
        second.unlink()
    else:
        other = write(tmp_path / "o.gguf", tensors=6, per_shard=2, prefix="o")[1]
        second.write_bytes(
            {"truncated": second.read_bytes()[:-40], "different model": other.read_bytes()}.get(
                damage, third.read_bytes()
            )
        )
    with pytest.raises(StrataError, match=damage) as error:
        open_shards(first)
    assert second.name in str(error.value)
