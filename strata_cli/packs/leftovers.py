"""Recognises, by their content, the unfinished downloads and conversions of releases that wrote no inventory."""

import re
from pathlib import Path

from strata_cli.base.ownership import is_own, is_plain_file, is_plain_folder
from strata_cli.packs.convert.files import is_needed
from strata_cli.packs.header import IncompleteHeaderError, MalformedHeaderError, parse_header

_DOWNLOAD_FOLDER = re.compile(r".+--.+--(?P<part>.+)--[0-9a-f]{12}")  # ORG--REPO--QUANT--COMMIT
_RANGE_BYTES = 16 * 2**20
_HEADER_BYTES = 32 * 2**20  # room for the largest vocabulary that can be converted


def _is_journal(start: bytes) -> bool:
    *lines, cut = start.replace(b"\r", b"").split(b"\n")
    are_offsets = all(line.isdigit() and int(line) % _RANGE_BYTES == 0 for line in lines)
    return are_offsets and (not cut or cut.isdigit())


def _is_weights(start: bytes) -> bool:
    is_safetensors = start[4:10] == b'\0\0\0\0{"'  # a 64-bit length, and then JSON
    return start.startswith(b"GGUF") or is_safetensors


def leftover_download(folder: Path) -> set[str]:
    """The names of Strata's files, if the folder is named as a download and holds weights or a part with a journal."""
    match = _DOWNLOAD_FOLDER.fullmatch(folder.name)
    if not match or not is_plain_folder(folder):
        return set()
    paths, names = list(folder.iterdir()), set()
    for path in paths:
        if path.suffix == ".part" and is_plain_file(path) and is_own(path.with_suffix(".done"), _is_journal):
            names |= {path.name, path.with_suffix(".done").name}
        elif path.suffix in (".gguf", ".safetensors") and is_own(path, _is_weights):
            names.add(path.name)
    if names and match["part"] == "safetensors":
        names |= {path.name for path in paths if is_needed(path.name)}
    return names


def _is_from_converter(path: Path) -> bool:
    """Whether Strata's converter wrote this GGUF, judged by the order of its keys and by two that it never writes.

    llama.cpp's converter writes general.type, and its quantizer general.quantization_version.
    """
    with path.open("rb") as file:
        try:
            keys = list(parse_header(file.read(_HEADER_BYTES)).metadata)
        except (IncompleteHeaderError, MalformedHeaderError):
            return False
    is_in_order = keys[:2] == ["general.architecture", "general.name"] and keys[-1] == "general.file_type"
    return is_in_order and {"general.type", "general.quantization_version"}.isdisjoint(keys)


def leftover_conversion(staging: Path) -> list[Path]:
    """The intermediate F16 file of a conversion that was killed, and the quantized file that was being written."""
    whole, quantized = staging / "f16.gguf", staging / "model.gguf"
    if not (is_plain_folder(staging) and is_plain_file(whole) and _is_from_converter(whole)):
        return []
    if is_own(quantized, lambda start: not any(start)):  # llama.cpp fills in the header last
        return [whole, quantized]
    return [whole]
