"""Image files, as clients send them. Their size is checked before they are decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from llm_engine.spec.errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads the MPO files of phones as a kind of JPEG.
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**26  # A phone's photo of 64 megapixels fits.
MAX_IMAGE_SIDE = 2**16 - 1  # which is JPEG's own limit
MAX_JPEG_SCANS = 1000  # Each is a pass over all the pixels, and may take only a few bytes. Encoders write about ten.

# What turns the stored pixels upright, for each EXIF orientation. The last four exchange the width and the height.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def open_image(data: bytes) -> Image.Image:
    """Return the first frame of an image file, upright and in RGB, over white. Raise RequestError."""
    with _refusing_bad_files():
        image = _read_header(data)
        image.load()
        transpose = _TRANSPOSES.get(_orientation(image))
        image = _as_rgb(image)
        image.info.clear()  # Whatever read its orientation next would turn it again.
        return image if transpose is None else image.transpose(transpose)


def stated_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the file's header, before any rotation. Raise RequestError."""
    with _refusing_bad_files():
        return _read_header(data).size


def checked_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that `open_image` would give, once the file is seen to be whole."""
    with _refusing_bad_files():
        _read_header(data).verify()  # Decoding a PNG does not read its checksums.
        image = _read_header(data)
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is read to its end, but at an eighth of its size.
        image.load()
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_IMAGE_BYTES:
        raise _refusal(f"the image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB; compress it or scale it down")


def _read_header(data: bytes) -> Image.Image:
    check_file_size(len(data))
    image = Image.open(BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
        raise _too_many_pixels(f"{image.width:,} x {image.height:,}")
    if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:  # the marker that starts a scan
        raise _refusal(f"the image is a JPEG of more than {MAX_JPEG_SCANS:,} scans; save it again")
    return image


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. Viewers show an image whose EXIF data is damaged as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's TIFF reader raises many types.
        return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


@contextmanager
def _refusing_bad_files() -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise _refusal("the image is not a PNG, JPEG, WebP or GIF file, or its start is damaged; send one") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels("too many") from None
    except Exception as error:  # Pillow's decoders raise many types.
        raise _refusal(f"the image is cut off or damaged ({str(error)[:100]}); send the whole file") from None


def _too_many_pixels(count: str) -> RequestError:
    limit = f"{MAX_IMAGE_PIXELS:,} in all and {MAX_IMAGE_SIDE:,} on a side"
    return _refusal(f"the image has {count} pixels but the limit is {limit}; scale it down")


def _refusal(message: str) -> RequestError:
    return RequestError("invalid_request", message)
