"""A saved conversation's file.

It holds a preamble, a JSON header, the tokens as 64-bit integers, and then llama.cpp's states: the whole one, and each
checkpoint. The preamble has the header's checksum, and the header has the size and checksum of all that follows.

Version 2 adds the owner to the header. A file of version 1 belongs to requests that give no scope.
"""

import json
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from strata_cli.engine.kv.folder import MAGIC
from strata_cli.engine.kv.memory import State
from strata_cli.engine.kv.owner import Owner
from strata_cli.engine.kv.prefix import Prefix, pack_tokens
from strata_cli.engine.kv.ram import Snapshot

FORMAT = 2
_FIXED_BYTES, _BYTES_PER_ENTRY = 512, 96  # at most, of the preamble and the header
_PREAMBLE = struct.Struct("<8sIIQ")  # the magic, the format, and the header's size and checksum


class DamagedFileError(Exception):
    """What is wrong with it."""


def most_overhead(prefix: Prefix) -> int:
    """An upper bound on what a file takes besides its states, in bytes."""
    entries = len(prefix.gaps) + len(prefix.branches) + len(prefix.checkpoints)
    return _FIXED_BYTES + _BYTES_PER_ENTRY * entries + len(prefix.tokens) * prefix.tokens.itemsize


def write(file: IO[bytes], key: str, snapshot: Snapshot) -> None:
    prefix = snapshot.prefix
    sections = [(np.frombuffer(prefix.tokens, np.uint8),), snapshot.state, *prefix.checkpoints.values()]
    header = {
        "key": key,
        "namespace": prefix.owner.namespace,
        "chat": prefix.owner.chat,
        "gaps": list(prefix.gaps.items()),
        "checkpoints": list(prefix.checkpoints),
        "branches": list(prefix.branches.items()),
        "settled": prefix.settled,
        "turns": prefix.turns,
        "sections": [[(part.size, checksum(part.data)) for part in section] for section in sections],
    }
    text = json.dumps(header).encode()
    file.write(_PREAMBLE.pack(MAGIC, FORMAT, len(text), checksum(text)) + text)
    file.writelines(part.data for section in sections for part in section)


@dataclass(frozen=True)
class _Part:
    offset: int
    size: int
    checksum: int


class SavedFile:
    """The file is mapped, so that a state goes from the system's cache to llama.cpp with no copy in between."""

    def __init__(self, path: Path, key: str) -> None:
        with path.open("rb") as file:
            if len(file.read(_PREAMBLE.size)) < _PREAMBLE.size:
                raise DamagedFileError("it is cut short")
            self._data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        version, header, offset = self._read_header()
        if header["key"] != key:
            raise DamagedFileError("it is from another model, or other settings")
        self._sections: list[list[_Part]] = []
        for section in header["sections"]:
            self._sections.append([])
            for size, digest in section:
                self._sections[-1].append(_Part(offset, size, digest))
                offset += size
        if offset != self._data.size:
            raise DamagedFileError("it is not of the size that its header gives")
        self.checkpoints: list[int] = header["checkpoints"]
        tokens = pack_tokens()
        tokens.frombytes(self._section(0)[0].data)
        self.prefix = Prefix(
            tokens,
            gaps=dict(header["gaps"]),
            branches=dict(header["branches"]),
            settled=header["settled"],
            turns=header["turns"],
            owner=Owner() if version == 1 else Owner(header["namespace"], header["chat"]),
        )

    def _read_header(self) -> tuple[int, Any, int]:
        """The version, the header, and where what follows it starts."""
        magic, version, size, digest = _PREAMBLE.unpack_from(self._data.data)
        if magic != MAGIC or not 1 <= version <= FORMAT:
            raise DamagedFileError(f"it is not a saved conversation of format 1 to {FORMAT}")
        (text,) = self._checked([_Part(_PREAMBLE.size, size, digest)])
        return version, json.loads(text.tobytes()), _PREAMBLE.size + size

    def _checked(self, parts: list[_Part]) -> State:
        state = tuple(self._data[part.offset : part.offset + part.size] for part in parts)
        if [checksum(data.data) for data in state] != [part.checksum for part in parts]:
            raise DamagedFileError("its checksum is wrong")
        return state

    def _section(self, number: int) -> State:
        return self._checked(self._sections[number])

    def snapshot(self, length: int, spare_bytes: int) -> Snapshot:
        """With the checkpoint at `length`, and as many earlier ones as `spare_bytes` hold."""
        prefix = self.prefix.copy()
        for end in sorted((end for end in self.checkpoints if end <= length), key=lambda end: (end != length, end)):
            number = 2 + self.checkpoints.index(end)
            spare_bytes -= sum(part.size for part in self._sections[number])
            if spare_bytes >= 0 or end == length:
                prefix.checkpoints[end] = tuple(part.copy() for part in self._section(number))
        return Snapshot(prefix, self._section(1))
