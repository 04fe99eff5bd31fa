"""Reads what `/attach` names: a text file, a picture, a PDF, a folder or a pattern."""

import glob
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.base.pictures import MAX_PICTURES, read_picture
from strata_cli.base.text import encodable, format_size
from strata_cli.sessions.attachments import Attachment

MAX_FILES = 500  # in one folder or pattern
MAX_TEXT_BYTES = 4 * 10**6  # of all the files of one /attach
_MAX_PDF_BYTES = 200 * 10**6
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_TOOL_FOLDERS = ("__pycache__", "node_modules")
_TOO_MUCH_TEXT = f"more text than the limit of {format_size(MAX_TEXT_BYTES)}"


@dataclass
class Documents:
    attachments: list[Attachment] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)  # what was left out, and why


def _pdf_pages(path: Path, check_in: Callable[[], None]) -> list[str]:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its remarks on odd files would be printed over the screen
    if path.stat().st_size > _MAX_PDF_BYTES:
        raise StrataError(f"{path} is larger than the limit of {format_size(_MAX_PDF_BYTES)}. Attach a part of it.")

    def texts() -> Iterator[str]:
        try:
            for page in PdfReader(path).pages:
                yield encodable(page.extract_text()).strip()
        except Exception as error:  # pypdf raises many kinds
            raise StrataError(
                f"Can't read {path} as a PDF: {str(error)[:200]}. If it opens elsewhere, print it to a new PDF."
            ) from None

    pages, characters = [], 0
    for text in texts():
        check_in()
        pages.append(text)
        characters += len(text)
        if characters > MAX_TEXT_BYTES:
            raise StrataError(f"{path} has {_TOO_MUCH_TEXT}. Attach a part of it.")
    return pages


def _read_pdf(path: Path, name: str, check_in: Callable[[], None]) -> Documents:
    pages = _pdf_pages(path, check_in)
    if not any(pages):
        raise StrataError(f"{path} has no text, so it is probably a scan. Attach its pages as pictures, or run OCR.")
    text = "\n\n".join(f"[Page {number}]\n{page or '(no text)'}" for number, page in enumerate(pages, 1))
    omission = f"Only the text of {name} is sent, and not its pictures."
    if blank := [str(number) for number, page in enumerate(pages, 1) if not page]:
        omission += f" Pages with no text: {', '.join(blank)}."
    return Documents([Attachment(name, text)], [omission])


def _read_file(path: Path, name: str, check_in: Callable[[], None], sees_pictures: bool) -> Documents:
    if not path.is_file():  # reading a pipe or a device might never end
        raise StrataError(f"{path} is not a plain file.")
    if path.suffix.lower() == ".pdf":
        return _read_pdf(path, name, check_in)
    if path.suffix.lower() in _PICTURE_SUFFIXES:
        if not sees_pictures:
            raise StrataError(f"This model can't see pictures, such as {path}. /model switches to one that can.")
        return Documents([Attachment(name, read_picture(path))])
    text = read_text(path, MAX_TEXT_BYTES)
    if "\0" in text:
        raise StrataError(f"{path} is not a text file, a PDF or a picture.")
    return Documents([Attachment(name, text.rstrip("\n"))])


def _files_in(folder: Path, omissions: list[str]) -> Iterator[Path]:
    """Hidden files often hold secrets, and a link may lead anywhere: those are sent only when named."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _TOOL_FOLDERS or path.is_symlink():
            omissions.append(f"{path} is hidden, a link or a tool's own. /attach takes it by name.")
        elif path.is_dir():
            yield from _files_in(path, omissions)
        else:
            yield path


def _require_within_limits(files: list[Attachment], path: Path) -> None:
    texts = [file.content for file in files if isinstance(file.content, str)]
    if sum(map(len, texts)) > MAX_TEXT_BYTES:
        raise StrataError(f"{path} has {_TOO_MUCH_TEXT}. Attach fewer files.")
    if len(files) - len(texts) > MAX_PICTURES:
        raise StrataError(f"{path} has more than the limit of {MAX_PICTURES} pictures. Attach fewer files.")


def read_documents(path: Path, check_in: Callable[[], None], *, sees_pictures: bool) -> Documents:
    """`check_in` is called between files and pages, and may raise to end the work."""
    found = Documents()
    if os.path.isdir(path):
        files = _files_in(path, found.omissions)
    elif os.path.exists(path):
        return _read_file(path, path.name, check_in, sees_pictures)
    else:
        files = (Path(name) for name in glob.iglob(str(path), recursive=True) if not os.path.isdir(name))
    paths = sorted(map(Path, map(os.path.abspath, islice(files, MAX_FILES + 1))))
    if not paths:
        raise StrataError(f"There is no file at {path}. Use /attach with a file, a folder or a pattern such as *.md.")
    if len(paths) > MAX_FILES:
        raise StrataError(f"{path} has more than the limit of {MAX_FILES} files. Choose some, as in {path}/*.md.")
    root = os.path.commonpath([each.parent for each in paths])
    for each in paths:
        check_in()
        try:
            read = _read_file(each, each.relative_to(root).as_posix(), check_in, sees_pictures)
        except StrataError as error:
            found.omissions.append(str(error))
            continue
        found.attachments += read.attachments
        found.omissions += read.omissions
        _require_within_limits(found.attachments, path)
    return found
