"""A vision projector, through llama.cpp's mtmd.

A picture becomes ordinary tokens and tiles. In a prompt, a tile is a run of one negative id made from the picture's
hash, so comparing prompts compares their pictures too.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.base.pictures import Picture
from strata_cli.llama.context import Context, check_batch_status
from strata_cli.llama.library import llama, logged_failure, on_log, take_error
from strata_cli.llama.tile_encoding import Encoding

mtmd: Any = import_module("llama_cpp.mtmd_cpp")  # after `library`, which finds what llama.cpp needs to load

_MOST_TILES = 2**12
_REMEMBERED_PICTURES = 256


def _tile_id(picture: Picture, index: int) -> int:
    """A negative id that fits 64 bits, as the prefix store needs."""
    return ~((picture.digest + index) % 2**63)


def _find_tile(tile: int, pictures: Sequence[Picture]) -> tuple[Picture, int]:
    indexed = ((picture, (~tile - picture.digest) % 2**63) for picture in pictures)
    return next(found for found in indexed if found[1] < _MOST_TILES)


def _chunk_tokens(chunk: int, tile: int) -> list[int]:
    count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
    if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return [tile] * int(count)
    return list(mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count])


class Projector:
    def __init__(self, path: Path, model: int, threads: int, *, use_gpu: bool, batch: int) -> None:
        """`batch` is the most tokens that the model reads in one step."""
        self._batch = batch
        mtmd.mtmd_helper_log_set(on_log, None)
        parameters = mtmd.mtmd_context_params_default()
        parameters.n_threads, parameters.use_gpu = threads, use_gpu
        parameters.print_timings = parameters.warmup = False
        self._on_node: Callable[..., bool] = lambda asking: False
        self._callback = llama.ggml_backend_sched_eval_callback(lambda _, asking, __: self._on_node(asking=asking))
        parameters.cb_eval = self._callback
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(path), model, parameters)
        if not self._handle or not mtmd.mtmd_support_vision(self._handle):
            raise logged_failure(f"Can't use {path} for pictures", "Pass the projector made for this model.")
        self._tokens: dict[int, list[int]] = {}
        self._remembering = threading.Lock()
        self._open = ExitStack()  # holds the picture that is being read, since its tiles take a step each
        self._open_digest: int | None = None
        self._open_chunks: list[int] = []
        self._encoder = ThreadPoolExecutor(1)
        self._encoding: Encoding | None = None
        self._encoded_chunk = 0

    @contextmanager
    def _split(self, picture: Picture, *, counting: bool = False) -> Iterator[list[int]]:
        """The tokens depend only on the size, so counting them takes no pixels."""
        width, height, pixels = (*picture.size(), None) if counting else picture.pixels()
        bitmap = mtmd.mtmd_bitmap_init(
            width, height, ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        )
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        try:
            text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), add_special=False, parse_special=True)
            if mtmd.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1):
                raise RequestError(f"The projector can't take a picture of {width} x {height}: {take_error()}.")
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _check_fit(self, chunk: int) -> None:
        """Refuses a non-causal tile larger than a batch: llama.cpp would split it, and attend wrongly with no error."""
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        is_tile = mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
        if is_tile and count > self._batch and mtmd.mtmd_decode_use_non_causal(self._handle, chunk):
            raise RequestError(
                f"A picture takes {count:,} tokens, which this model must read in one step, and a step takes "
                f"{self._batch:,}. Start Strata with --prefill {count} or more, or send a smaller picture."
            )

    def tokens(self, picture: Picture) -> list[int]:
        """The ids that stand for a picture in a prompt. Safe to call from any thread."""
        if known := self._tokens.get(picture.digest):
            return known
        with self._split(picture, counting=True) as chunks:
            for chunk in chunks:
                self._check_fit(chunk)
            tokens = [token for n, chunk in enumerate(chunks) for token in _chunk_tokens(chunk, _tile_id(picture, n))]
        with self._remembering:
            self._tokens[picture.digest] = tokens
            if len(self._tokens) > _REMEMBERED_PICTURES:
                del self._tokens[next(iter(self._tokens))]
        return tokens

    def encoding(self, tile: int, pictures: Sequence[Picture]) -> Encoding:
        """Starts or continues a tile's encoding. Only one runs at a time, so any other tile's is abandoned."""
        if self._encoding and self._encoding.tile != tile:
            self.abandon()
        if not self._encoding:
            self._encoding = Encoding(tile, self._encoder, partial(self._encode, *_find_tile(tile, pictures)))
        return self._encoding

    def abandon(self) -> None:
        if self._encoding:
            self._encoding.abandon()
        self._encoding = None

    def _encode(self, picture: Picture, index: int, encoding: Encoding) -> None:
        self._on_node = encoding.on_node
        if picture.digest != self._open_digest:
            self._open.close()
            self._open_digest = None
            self._open_chunks = self._open.enter_context(self._split(picture))
            self._open_digest = picture.digest
        self._encoded_chunk = self._open_chunks[index]
        if mtmd.mtmd_encode_chunk(self._handle, self._encoded_chunk):
            raise EngineError(f"llama.cpp could not encode a picture: {take_error()}.")

    def read_encoded(self, context: Context, slot: int, position: int) -> int:
        """Runs the tile that is done through the model. Returns its positions, which may be fewer than its tokens."""
        self._encoding = None
        after, batch = llama.llama_pos(), llama.llama_n_batch(context.handle)
        tile = (self._encoded_chunk, mtmd.mtmd_get_output_embd(self._handle))
        place = (position, slot, batch, ctypes.byref(after), mtmd.mtmd_helper_post_decode_callback(), None)
        status = mtmd.mtmd_helper_decode_image_chunk(self._handle, context.handle, *tile, *place)
        check_batch_status(status, "read a picture")
        return int(after.value) - position
