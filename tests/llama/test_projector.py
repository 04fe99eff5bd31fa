"""How the projector's failures reach its callers. llama.cpp's mtmd is replaced, so no vision model is needed."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.base.pictures import Picture
from strata_cli.llama import library, vision
from strata_cli.llama.context import NoRoomError
from strata_cli.llama.failures import OutOfMemoryError
from tests.support.bodies import png


@pytest.fixture
def mtmd(monkeypatch):
    library.take_error()
    monkeypatch.setattr(vision, "mtmd", replacement := Mock())
    monkeypatch.setattr(vision.llama, "llama_n_batch", lambda _: 64)
    return replacement


def open_projector():
    return vision.Projector(Path("mmproj.gguf"), model=0, threads=1, use_gpu=False, batch=64)


def log_error(text):
    library.on_log(library._ERROR_LEVEL, text.encode(), None)


@pytest.mark.parametrize(
    ("logged", "kind"), [("failed to allocate CUDA0 buffer", OutOfMemoryError), ("unknown projector", EngineError)]
)
def test_a_projector_that_finds_no_memory_lets_the_plan_shrink(mtmd, logged, kind):
    mtmd.mtmd_init_from_file.side_effect = lambda *_: log_error(logged)
    with pytest.raises(EngineError, match=logged) as failure:
        open_projector()
    assert failure.type is kind


@pytest.mark.parametrize(("status", "kind"), [(1, NoRoomError), (-3, EngineError)])
def test_a_tile_that_finds_no_cells_can_be_tried_again(mtmd, status, kind):
    mtmd.mtmd_helper_decode_image_chunk.return_value = status
    log_error("failed to decode image")
    with pytest.raises(EngineError, match="read a picture") as failure:
        open_projector().read_encoded(Mock(), slot=0, position=0)
    assert failure.type is kind
    assert "decode image" not in library.take_error()


def test_a_picture_larger_than_a_batch_is_refused_only_if_it_cannot_be_split(mtmd):
    mtmd.mtmd_default_marker.return_value = b"<picture>"
    mtmd.mtmd_input_text.return_value = vision.ctypes.c_int()
    mtmd.mtmd_bitmap_init.return_value = mtmd.mtmd_tokenize.return_value = 0
    mtmd.mtmd_input_chunks_size.return_value = 1
    mtmd.mtmd_input_chunk_get_n_tokens.return_value = 65
    mtmd.mtmd_decode_use_non_causal.return_value = True
    with pytest.raises(RequestError, match="--prefill 65"):
        open_projector().tokens(Picture(png("red")))
    mtmd.mtmd_decode_use_non_causal.return_value = False
    assert len(open_projector().tokens(Picture(png("red")))) == 65
