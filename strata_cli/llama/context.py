"""A llama context: the KV cache, divided among numbered slots, and the means to run tokens through it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_cli.base.errors import EngineError
from strata_cli.llama.library import llama, logged_failure, take_error
from strata_cli.llama.threads import ThreadPool

Floats = NDArray[np.float32]
State = NDArray[np.uint8]

_PARTIAL_ONLY = 1
_NO_ROOM = 1  # of the statuses of a batch
_logits_address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)(
    ("llama_get_logits_ith", llama._lib)
)


class NoRoomError(EngineError):
    """The KV cache has no cells for a batch. The batch was not computed, so it can be tried again."""


def check_batch_status(status: int, doing: str) -> None:
    if status == _NO_ROOM:
        take_error()  # or what llama.cpp has just logged would be given as the cause of a later failure
        raise NoRoomError(f"The KV cache has no room to {doing}.\nRaise --max-context, or lower --prefill.")
    if status:
        raise logged_failure(f"llama.cpp could not {doing}")


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one slot. Logits are computed for the last `outputs` of them."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


class SlidingWindow(NamedTuple):
    tokens: int
    capacity: int  # cells of its cache


def _state_flags(partial: bool) -> int:
    return _PARTIAL_ONLY if partial else 0


def view_floats(pointer: Any, count: int) -> Floats:
    floats = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float * count)).contents
    return np.frombuffer(memoryview(floats), np.float32)


def new_context(model: int, parameters: Any) -> int:
    if not (handle := llama.llama_init_from_model(model, parameters)):
        raise logged_failure("llama.cpp can't run this model", "Try a smaller --max-context, or --kv f16.")
    return int(handle)


class Context:
    def __init__(self, model: int, parameters: Any, threads: ThreadPool) -> None:
        self.handle = new_context(model, parameters)
        self._threads = threads
        threads.attach(self.handle)
        self._memory = llama.llama_get_memory(self.handle)
        self._batch = llama.llama_batch_ext_init(self.handle)
        self._logit_views: dict[int, Floats] = {}
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self.handle)

    def decode(self, chunks: Sequence[Chunk], hidden: Floats | None = None) -> None:
        """`hidden` has a row for each token, and is for a draft head."""
        batch, position = self._batch, (llama.llama_pos * 4)()
        llama.llama_batch_ext_clear(batch)
        for chunk in chunks:
            first_output = len(chunk.tokens) - chunk.outputs
            for offset, token in enumerate(chunk.tokens):
                index = llama.llama_batch_ext_add_token(batch, chunk.slot, token)
                position[0] = chunk.position + offset
                llama.llama_batch_ext_set_pos(batch, index, position)
                if offset >= first_output:
                    llama.llama_batch_ext_set_output_logits(batch, index, True)
                if hidden is not None:
                    row = hidden[index].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                    llama.llama_batch_ext_set_embd_state(batch, index, llama.llama_embd(row, 1, hidden.shape[1]))
        status = self._threads.process(self.handle, batch, sum(len(chunk.tokens) for chunk in chunks))
        check_batch_status(status, "run the model")

    def logits(self, index: int) -> Floats:
        """Of the index-th token of the last batch. A view that the next batch overwrites."""
        address = _logits_address(self.handle, index)
        if (view := self._logit_views.get(address)) is None:
            view = self._logit_views[address] = view_floats(address, self._vocabulary_size)
        return view

    def next_position(self, slot: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, slot)) + 1

    def scarce_window(self) -> SlidingWindow | None:
        """The model's sliding window, if its cache is too small for every slot's window and a batch. Otherwise None.

        llama.cpp makes that cache no larger than the context, however many slots there are.
        """
        tokens, cells = llama.llama_model_n_swa(llama.llama_get_model(self.handle)), llama.llama_n_ctx(self.handle)
        enough = tokens * llama.llama_n_seq_max(self.handle) + llama.llama_n_ubatch(self.handle)
        return SlidingWindow(tokens, cells) if tokens and cells < enough else None

    def truncate(self, slot: int, position: int) -> bool:
        """Forgets from `position` on. False if a recurrent state can't go back that far."""
        return bool(llama.llama_memory_seq_rm(self._memory, slot, position, -1))

    def wipe(self) -> None:
        """Empties every slot, and zeroes the cells."""
        llama.llama_memory_clear(self._memory, True)

    def share(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def state_size(self, slot: int, *, partial: bool = False) -> int:
        return int(llama.llama_state_seq_get_size_ext(self.handle, slot, _state_flags(partial)))

    def save(self, slot: int, *, partial: bool = False) -> State:
        """A partial state is only what can't be rewound: the recurrent state, or the sliding window."""
        state = np.empty(self.state_size(slot, partial=partial), np.uint8)
        pointer = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        llama.llama_state_seq_get_data_ext(self.handle, pointer, state.size, slot, _state_flags(partial))
        return state

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool:
        pointer = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return bool(llama.llama_state_seq_set_data_ext(self.handle, pointer, state.size, slot, _state_flags(partial)))
