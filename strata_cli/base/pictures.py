"""Pictures as users send them."""

import hashlib
import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from strata_cli.base.errors import RequestError
from strata_cli.base.text import format_size

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PICTURES = 32  # in one request
MAX_PICTURE_BYTES = 25 * 10**6
# What a request's body needs for its pictures at both limits. Base64 takes four characters for three bytes.
MAX_ENCODED_PICTURES_BYTES = MAX_PICTURES * 4 * math.ceil(MAX_PICTURE_BYTES / 3)
MAX_PICTURE_PIXELS = 65 * 10**6  # phones take photos of 48, 50 and 64 megapixels
MAX_PICTURE_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_TOO_LARGE = (
    f"A picture is past the limits of {MAX_PICTURE_PIXELS // 10**6} megapixels and {MAX_PICTURE_ASPECT}:1 sides. "
    "Shrink or crop it."
)
_PNG_DEPTH = 24  # the offset of the bits per sample

# A file of a few kB can take 260 MB to decode, so requests that come together take turns.
_decoding = threading.Semaphore(2)

warnings.filterwarnings("ignore", module=r"PIL\.")  # of odd files, which are read or refused here


@contextmanager
def _decoded(data: bytes) -> "Iterator[Image]":
    """The picture, turned upright. Pillow releases the GIL while it works, so other threads go on."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            shorter, longer = sorted(image.size)
            if shorter * longer > MAX_PICTURE_PIXELS or longer > MAX_PICTURE_ASPECT * shorter:
                raise RequestError(_TOO_LARGE)
            # A phone's JPEG may hold further frames too, but those are previews and depth maps.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise RequestError("A picture is animated, and a model sees only one frame. Send the frames apart.")
            with _decoding:
                image.load()
                with suppress(Exception):  # damaged Exif data is no reason to refuse the pixels
                    ImageOps.exif_transpose(image, in_place=True)
                yield image
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(_TOO_LARGE) from None
    except Exception:  # Pillow's decoders raise many kinds
        raise RequestError(f"A picture is damaged, or is not one of: {', '.join(_FORMATS)}.") from None


def _with_8_bits(image: "Image", png_depth: int) -> "Image":
    """Pillow clips 16-bit grey to white, and leaves a PNG's transparent colour in the file's own depth."""
    key = image.info.get("transparency")
    if image.mode == "I;16":
        levels = [255 if level == key else (level + 128) // 257 for level in range(2**16)]
        image = image.convert("I").point(levels, "L")
        image.info.pop("transparency", None)
    elif image.mode == "L" and isinstance(key, int) and png_depth in (2, 4):
        image.info["transparency"] = key * 255 // (2**png_depth - 1)
    elif image.mode == "RGB" and isinstance(key, tuple) and png_depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)
    return image


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


@dataclass
class _Findings:
    size: tuple[int, int] | None = None
    problem: str = ""


@lru_cache(maxsize=4096)
def _findings(digest: int) -> _Findings:
    """Caches a picture's size or its error by digest, without the pixels: a chat sends it again every turn."""
    return _Findings()


@dataclass(frozen=True)
class Picture:
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) > MAX_PICTURE_BYTES:
            raise RequestError(f"A picture is larger than the limit of {format_size(MAX_PICTURE_BYTES)}. Shrink it.")

    @cached_property
    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.data).digest()[:16])

    def size(self) -> tuple[int, int]:
        """The width and height that `pixels` gives. Raises RequestError if that would."""
        found = _findings(self.digest)
        if not (found.size or found.problem):
            try:
                with _decoded(self.data) as image:
                    found.size = image.size
            except RequestError as error:
                found.problem = str(error)
        if not found.size:
            raise RequestError(found.problem)
        return found.size

    def pixels(self) -> tuple[int, int, bytes]:
        """Width, height and RGB bytes: upright, and on white where it is transparent."""
        with _decoded(self.data) as image:
            flat = _on_white(_with_8_bits(image, self.data[_PNG_DEPTH] if image.format == "PNG" else 0))
            return flat.width, flat.height, flat.tobytes()


def read_picture(path: Path) -> Picture:
    try:
        with path.expanduser().open("rb") as file:
            picture = Picture(file.read(MAX_PICTURE_BYTES + 1))
        picture.size()
    except OSError as error:
        raise RequestError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None
    return picture
