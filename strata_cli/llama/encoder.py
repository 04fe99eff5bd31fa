"""An embedding or reranking model: batches of tokens in, and a vector or a score for each text out."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strata_cli.base.errors import StrataError
from strata_cli.base.text import format_size
from strata_cli.llama.context import Floats, check_batch_status, new_context, view_floats
from strata_cli.llama.devices import find_devices
from strata_cli.llama.framing import STRIP_ACCENTS_KEY
from strata_cli.llama.kernels import Kernels, KernelsUnavailableError
from strata_cli.llama.library import Library, llama
from strata_cli.llama.parameters import LOAD_COPIED, load_model, metadata_overrides
from strata_cli.llama.threads import ThreadPool
from strata_cli.planning.encoder_spec import BATCH_TOKENS, EncoderSpec
from strata_cli.planning.machine import usable_cores

_MOST_TEXTS = 64  # in a batch


def _gpu_for(spec: EncoderSpec, library: Library) -> ctypes.c_void_p:
    machine, devices = find_devices(library, None, None)
    if not machine.gpus:
        raise StrataError("There is no GPU for it.\nServe without --encoder-device gpu.")
    gpu, device = max(zip(machine.gpus, devices, strict=True), key=lambda pair: pair[0].free)
    if gpu.free < spec.memory_bytes:
        raise StrataError(
            f"It needs {format_size(spec.memory_bytes)} of VRAM, and {format_size(gpu.free)} is free.\n"
            "Serve with a larger --encoder-gib, or without --encoder-device gpu."
        )
    return device


class Encoder:
    def __init__(self, spec: EncoderSpec, notice: Callable[[str], None]) -> None:
        self._spec, self._notice = spec, notice
        library = Library()
        kernels = self._load_kernels(library)
        self._threads = spec.options.threads or usable_cores()
        self._pool = ThreadPool(library, kernels, self._threads, fixed=True)
        self.model = self._load_weights([_gpu_for(spec, library)] if spec.on_gpu else [])
        has_state = llama.llama_model_is_recurrent(self.model) or llama.llama_model_is_hybrid(self.model)
        self.most_texts = 1 if has_state else _MOST_TEXTS  # each text would need a state of its own
        self.width: int = 1 if spec.role == "reranking" else llama.llama_model_n_embd_out(self.model)
        self._context = new_context(self.model, self._context_parameters())
        self._pool.attach(self._context)
        self._batch = llama.llama_batch_ext_init(self._context)

    def _load_kernels(self, library: Library) -> Kernels | None:
        try:
            return Kernels(library) if self._spec.options.backend == "strata" and not self._spec.on_gpu else None
        except KernelsUnavailableError as error:
            self._notice(f"Strata's kernels can't be used: {error}. Running on ggml's.")
            return None

    def _load_weights(self, devices: Sequence[ctypes.c_void_p]) -> int:
        """They are copied and not mapped, so that a change to the file can't reach a vector."""
        parameters = llama.llama_model_default_params()
        self._devices = (ctypes.c_void_p * (len(devices) + 1))(*devices)  # llama.cpp keeps a pointer to them
        parameters.devices, parameters.load_mode = ctypes.cast(self._devices, ctypes.c_void_p), LOAD_COPIED
        parameters.kv_overrides = self._overrides = metadata_overrides({STRIP_ACCENTS_KEY: False})  # `Framing` does it
        parameters.n_gpu_layers = -1 if devices else 0
        return load_model(self._spec.shards.paths, parameters)

    def _pooling(self) -> int:
        if self._spec.role == "reranking":
            return int(llama.LLAMA_POOLING_TYPE_RANK)
        if stated := self._spec.shards.header.number("{}.pooling_type"):
            return stated
        self._notice("Its file names no pooling, so a text's vector is the mean of its tokens'.")
        return int(llama.LLAMA_POOLING_TYPE_MEAN)

    def _context_parameters(self) -> Any:
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = max(self._spec.max_tokens, BATCH_TOKENS)
        parameters.n_seq_max, parameters.kv_unified = self.most_texts, True
        parameters.n_threads = parameters.n_threads_batch = self._threads
        parameters.embeddings, parameters.pooling_type, parameters.no_perf = True, self._pooling(), True
        return parameters

    def compute(self, texts: Sequence[Sequence[int]], *, on_one_thread: bool) -> Floats:
        """A row for each text. Together they must fit a batch."""
        batch, position = self._batch, (llama.llama_pos * 4)()
        llama.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(texts):
            for offset, token in enumerate(tokens):
                index = llama.llama_batch_ext_add_token(batch, sequence, token)
                position[0] = offset
                llama.llama_batch_ext_set_pos(batch, index, position)
                llama.llama_batch_ext_set_output_embd(batch, index, True)
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        threads = 1 if on_one_thread else self._threads
        llama.llama_set_n_threads(self._context, threads, threads)
        is_t5 = llama.llama_model_has_encoder(self.model)
        kind = llama.LLAMA_PROCESS_TYPE_ENCODE if is_t5 else llama.LLAMA_PROCESS_TYPE_DECODE
        check_batch_status(llama.llama_process(self._context, kind, batch), "run the model")
        rows = (llama.llama_get_embeddings_seq(self._context, sequence) for sequence in range(len(texts)))
        return np.stack([view_floats(row, self.width) for row in rows])
