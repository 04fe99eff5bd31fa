"""Pictures as users send them."""

import hashlib
import io
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from strata_cli.base.errors import RequestError
from strata_cli.base.text import format_size

MAX_PICTURE_BYTES = 20 * 10**6
MAX_PICTURE_PIXELS = 40 * 10**6
MAX_PICTURE_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


@dataclass(frozen=True)
class Picture:
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) > MAX_PICTURE_BYTES:
            raise RequestError(f"A picture is larger than the limit of {format_size(MAX_PICTURE_BYTES)}. Shrink it.")

    @cached_property
    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.data).digest()[:16])

    def pixels(self) -> tuple[int, int, bytes]:
        """Width, height and RGB bytes: upright, and on white where it is transparent."""
        from PIL import Image, ImageOps

        too_large = RequestError(
            f"A picture is past the limits of {MAX_PICTURE_PIXELS // 10**6} megapixels "
            f"and {MAX_PICTURE_ASPECT}:1 sides. Shrink or crop it."
        )
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(self.data), formats=_FORMATS) as image:
                if image.width * image.height > MAX_PICTURE_PIXELS or max(image.size) > MAX_PICTURE_ASPECT * min(
                    image.size
                ):
                    raise too_large
                upright = ImageOps.exif_transpose(image).convert("RGBA")
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise RequestError(f"A picture is damaged, or is not one of: {', '.join(_FORMATS)}.") from None
        flat = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        return flat.width, flat.height, flat.tobytes()


def read_picture(path: Path) -> Picture:
    try:
        with path.expanduser().open("rb") as file:
            picture = Picture(file.read(MAX_PICTURE_BYTES + 1))
        picture.pixels()
    except OSError as error:
        raise RequestError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None
    return picture
