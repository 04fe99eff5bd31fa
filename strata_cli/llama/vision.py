"""A vision projector, through llama.cpp's mtmd.

A picture becomes ordinary tokens and tiles. In a prompt, a tile is a run of one negative id made from the picture's
hash, so comparing prompts compares their pictures too.
"""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from llama_cpp import mtmd_cpp

from strata_cli.base.errors import EngineError, RequestError
from strata_cli.base.pictures import Picture
from strata_cli.llama.context import Context
from strata_cli.llama.library import llama, on_log, take_error

mtmd: Any = mtmd_cpp

_TILE_BITS = 16
_REMEMBERED_PICTURES = 256


class Projector:
    def __init__(self, path: Path, model: int, threads: int, *, use_gpu: bool) -> None:
        mtmd.mtmd_helper_log_set(on_log, None)
        parameters = mtmd.mtmd_context_params_default()
        parameters.n_threads, parameters.use_gpu = threads, use_gpu
        parameters.print_timings = parameters.warmup = False
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(path), model, parameters)
        if not self._handle or not mtmd.mtmd_support_vision(self._handle):
            raise EngineError(
                f"Can't use {path} for pictures: {take_error()}.\nPass the projector made for this model."
            )
        self._tokens: dict[int, list[int]] = {}
        self._open = ExitStack()  # holds the picture that is being read, since its tiles take a step each
        self._open_digest: int | None = None
        self._open_chunks: list[int] = []

    @contextmanager
    def _split(self, picture: Picture) -> Iterator[list[int]]:
        width, height, pixels = picture.pixels()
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

    def tokens(self, picture: Picture) -> list[int]:
        if picture.digest not in self._tokens:
            tokens: list[int] = []
            with self._split(picture) as chunks:
                for index, chunk in enumerate(chunks):
                    count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                    if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                        tokens += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count]
                    else:
                        tokens += [~(picture.digest << _TILE_BITS | index)] * count
            if len(self._tokens) >= _REMEMBERED_PICTURES:
                del self._tokens[next(iter(self._tokens))]
            self._tokens[picture.digest] = tokens
        return self._tokens[picture.digest]

    def read_tile(self, context: Context, slot: int, position: int, tile: int, pictures: Sequence[Picture]) -> int:
        """Runs one tile through the model. Returns the positions it takes, which may be fewer than its tokens."""
        digest, index = divmod(~tile, 1 << _TILE_BITS)
        if digest != self._open_digest:
            self._open.close()
            self._open_chunks = self._open.enter_context(self._split(next(p for p in pictures if p.digest == digest)))
            self._open_digest = digest
        after, batch = llama.llama_pos(), llama.llama_n_batch(context.handle)
        arguments = (self._open_chunks[index], position, slot, batch, False, ctypes.byref(after))
        if mtmd.mtmd_helper_eval_chunk_single(self._handle, context.handle, *arguments):
            raise EngineError(f"llama.cpp could not read a picture: {take_error()}.")
        return int(after.value) - position
