"""The one image policy: whatever a row names becomes an upright 8-bit RGB picture, or an error that says why not."""

import base64
import io
import os
import re
import stat
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from vlm.batch import ImageSource
from vlm.errors import RowError

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million

# Pillow's own limit is lower, and cannot be set for one call.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Named one by one, since Pillow reads some other formats by running a program on them.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/\s]{30}")  # JPEG, PNG, GIF, WebP
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)

AnyImage = str | Path | bytes | ImageSource | Image.Image


def load_image(source: AnyImage) -> Image.Image:
    """The first frame of a file, data URI, bytes or Pillow image: upright, in RGB, with transparency on white."""
    with _opened(source) as image:
        turn = _TO_UPRIGHT.get(_orientation(image))
        image.load()
        picture = _as_rgb(image)
    picture.info = {}  # so that nobody applies the orientation again
    return picture if turn is None else picture.transpose(turn)


def image_size(source: AnyImage) -> tuple[int, int]:
    """The width and height of `load_image(source)`, from the header alone."""
    with _opened(source) as image:
        return (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size


def is_image(content: bytes) -> bool:
    try:
        image_size(content)
    except RowError:
        return False
    return True


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(_URL.match(value.strip())) and not value.strip().lower().startswith("file:")


def image_source(value: object, folder: Path) -> ImageSource:
    """What a row means by a path, a data URI, base64, bytes, or a mapping with `bytes`, `path` or `url`."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url") or value
    if isinstance(value, bytes):
        return ImageSource(value)
    if not isinstance(value, str) or "\0" in value:
        raise RowError(f"an image must be a path, a data URI or bytes, not {value!r:.80}.")
    value = value.strip()
    if prefix := _DATA_URI.match(value):
        return _from_base64(value[prefix.end() :])
    if _BARE_BASE64.match(value) and "." not in value:
        return _from_base64(value)
    if value.lower().startswith("file://"):
        value = unquote(value[len("file://") :].removeprefix("localhost"))
    elif _URL.match(value):
        raise RowError(f"the image {value:.200} is a URL, and URLs are never fetched. Download it and give its path.")
    return ImageSource(as_on_disk(folder / value.replace("\\", "/")))


def require_file(path: Path) -> None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise RowError(f"the image {path} is missing. Correct its path, or the image folder.") from None
    except (OSError, ValueError) as error:
        raise RowError(f"the image {path!s:.300} cannot be opened: {getattr(error, 'strerror', error)}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise RowError(f"the image {path} is not a file. Correct its path.")
    if not status.st_size:
        raise RowError(f"the image {path} is an empty file. Replace it.")


def _from_base64(text: str) -> ImageSource:
    try:
        return ImageSource(base64.b64decode(unquote(text) + "==", altchars=b"-_"))
    except ValueError:
        raise RowError("the image inside the row is not valid base64. Encode it again.") from None


def as_on_disk(path: Path) -> Path:
    """Windows and macOS ignore letter case and how accents are composed, so paths written there may differ in both."""
    if os.path.exists(path) or path.parent == path or len(path.parts) > 64:  # noqa: PTH110 (it never raises)
        return path
    parent = as_on_disk(path.parent)
    try:
        name = _folded_names(parent, parent.stat().st_mtime_ns).get(_folded(path.name))
    except (OSError, ValueError):
        return path
    return parent / name if name else path


def edition(content: Path | bytes) -> bytes:
    """Changes when a file does. It is empty for a missing file, and for an image inside the row."""
    with suppress(OSError, ValueError):
        if isinstance(content, Path):
            status = as_on_disk(content).stat()
            return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return b""


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=256)
def _folded_names(folder: Path, changed_at: int) -> dict[str, str | None]:
    """A folder's names by their folded form, or None where two share it."""
    names: dict[str, str | None] = {}
    for entry in folder.iterdir():
        folded = _folded(entry.name)
        names[folded] = None if folded in names else entry.name
    return names


@contextmanager
def _opened(source: AnyImage) -> Iterator[Image.Image]:
    """Yields the undecoded image, and words whatever goes wrong with it."""
    if isinstance(source, str):
        source = image_source(source, Path())
    content = source.content if isinstance(source, ImageSource) else source
    if isinstance(content, Path):
        require_file(content)
    name = f"the image {content}" if isinstance(content, Path) else "the embedded image"
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down."
    try:
        if isinstance(content, Image.Image):
            yield content
            return
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise RowError(too_large) from None
    except UnidentifiedImageError:
        raise RowError(f"{name} is damaged or in an unknown format. Save it as JPEG or PNG.") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise almost any type
        raise RowError(f"{name} cannot be decoded ({error}). Replace it.") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own method would decode the picture to look behind it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the picture
        return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales grey from the smallest usual range that holds it, where Pillow would clip it at 255."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), nan=0, posinf=0, neginf=0)
    usual_tops = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= usual_tops[-1]:
        low, high = 0, next(top for top in usual_tops if high <= top)
    grey = np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
