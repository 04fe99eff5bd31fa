"""The embedding and reranking models that a server has running beside its chat model. For the event loop alone.

They share the memory that the chat model's plan has left, and only ever take each other's place.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from strata_cli.base.errors import RequestError
from strata_cli.base.options import EngineOptions, ServerOptions
from strata_cli.base.text import format_size
from strata_cli.engine.encoder.client import EncoderClient
from strata_cli.packs.manifest import Manifest, Pack
from strata_cli.packs.roles import PackRole
from strata_cli.planning.encoder_spec import EncoderSpec, encoder_spec
from strata_cli.planning.layout import GIB
from strata_cli.server.errors import refusing_failures
from strata_cli.server.log_output import log

_IDLE_SECONDS = 300  # unless --idle-unload is set
_MOST_RUNNING = 4


@dataclass(eq=False)
class RunningEncoder:
    client: EncoderClient
    manifest: Manifest
    users: int = 0
    unloading: asyncio.TimerHandle | None = None
    unloads_at: float = 0  # by the calendar's clock

    @property
    def spec(self) -> EncoderSpec:
        return self.client.spec


class Encoders:
    def __init__(
        self, server: ServerOptions, engine: EngineOptions, room: Callable[[], int], has_rivals: Callable[[], bool]
    ) -> None:
        """`room` gives the bytes of RAM that they may have in all, and `has_rivals` whether replies are running."""
        self._on_gpu, self._idle_seconds = server.encoder_device == "gpu", server.idle_unload or _IDLE_SECONDS
        self._engine, self._room, self._has_rivals = engine, room, has_rivals
        self._current: dict[str, RunningEncoder] = {}
        self._all: set[RunningEncoder] = set()  # also those that are only finishing their requests
        self._admitting = asyncio.Lock()
        self._released = asyncio.Event()

    def running(self) -> dict[str, RunningEncoder]:
        return {name: each for name, each in self._current.items() if each.client.is_running}

    def _close(self, encoder: RunningEncoder) -> None:
        if encoder.unloading:
            encoder.unloading.cancel()
        if self._current.get(encoder.spec.name) is encoder:
            del self._current[encoder.spec.name]
        self._all.discard(encoder)
        self._released.set()
        asyncio.get_running_loop().run_in_executor(None, encoder.client.close)
        log.info("Unloaded %s", encoder.spec.name)

    def unload(self, name: str) -> None:
        """It first finishes the requests that it has."""
        if (encoder := self._current.pop(name, None)) and not encoder.users:
            self._close(encoder)

    def _fits(self, spec: EncoderSpec) -> bool:
        if self._on_gpu:  # each process checks the free VRAM, so only one of each role is kept
            return all(each.spec.role != spec.role for each in self._all)
        taken = sum(each.spec.memory_bytes for each in self._all)
        return len(self._all) < _MOST_RUNNING and taken + spec.memory_bytes <= self._room()

    async def _make_room(self, spec: EncoderSpec) -> None:
        while not self._fits(spec):
            if not self._on_gpu and spec.memory_bytes > (room := self._room()):
                raise RequestError(
                    f"{spec.name} needs {format_size(spec.memory_bytes)} of RAM, and {format_size(room)} is left "
                    f"beside the chat model.\nServe with --encoder-gib {spec.memory_bytes / GIB + 0.05:.1f}, "
                    "or lower max_context in its table of config.toml."
                )
            least_used = min(self._all, key=lambda each: (each.users > 0, each.unloads_at))
            self._released.clear()
            if self._current.get(least_used.spec.name) is least_used:
                self.unload(least_used.spec.name)
            await self._released.wait()

    def _usable(self, pack: Pack, role: PackRole) -> RunningEncoder | None:
        encoder = self._current.get(pack.name)
        if encoder and (encoder.manifest != pack.manifest or encoder.spec.has_changed()):
            self.unload(pack.name)
            return None
        return encoder if encoder and encoder.spec.role == role else None

    async def _admit(self, pack: Pack, role: PackRole) -> RunningEncoder:
        with refusing_failures():
            spec = await asyncio.to_thread(encoder_spec, pack, role, self._engine, on_gpu=self._on_gpu)
        async with self._admitting:
            if encoder := self._usable(pack, role):
                return encoder
            await self._make_room(spec)
            log.info("Loading %s, for %s, on the %s", spec.name, role, "GPU" if self._on_gpu else "CPU")
            encoder = self._current[pack.name] = RunningEncoder(EncoderClient(spec, self._has_rivals), pack.manifest)
            self._all.add(encoder)
            return encoder

    def _release(self, encoder: RunningEncoder) -> None:
        encoder.users -= 1
        if encoder.users:
            return
        self._released.set()  # one that waits for room can now take its place
        if self._current.get(encoder.spec.name) is not encoder:
            self._close(encoder)
        else:
            encoder.unloading = asyncio.get_running_loop().call_later(self._idle_seconds, self._close, encoder)
            encoder.unloads_at = time.time() + self._idle_seconds

    @asynccontextmanager
    async def using(self, pack: Pack, role: PackRole) -> AsyncIterator[EncoderClient]:
        encoder = self._usable(pack, role) or await self._admit(pack, role)
        encoder.users += 1
        encoder.unloads_at = time.time() + self._idle_seconds
        if encoder.unloading:
            encoder.unloading.cancel()
        try:
            yield encoder.client
        finally:
            self._release(encoder)

    def close(self) -> None:
        """Call it once the event loop has ended."""
        for encoder in self._all:
            encoder.client.close()
