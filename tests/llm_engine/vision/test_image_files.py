"""Image files as cameras, phones and screenshot tools write them."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from llm_engine.spec.errors import RequestError
from llm_engine.vision.files import MAX_IMAGE_BYTES, checked_size, open_image

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 80, 3), dtype=np.uint8))
WHITE, RED = (255, 255, 255), (255, 0, 0)


def saved(image, file_format="PNG", **options):
    file = BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    for index, pixel in enumerate(pixels):
        image.putpixel((index, 0), pixel)
    return image


def palette_row():
    image = row("P", 0, 1)
    image.putpalette([0, 0, 0, *RED])
    return image


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_upright(file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(NOISE, file_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(data)))
    assert np.array_equal(ImageOps.exif_transpose(open_image(data)), expected)
    assert checked_size(data) == expected.size


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_exif_data_is_ignored():
    assert open_image(saved(NOISE, "PNG", exif=b"Exif\0\0not a TIFF header")).size == NOISE.size


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(row("RGBA", (0, 0, 0, 0), (*RED, 255), (0, 0, 0, 128))), [WHITE, RED, (127, 127, 127)]),
        (saved(row("RGBA", (0, 0, 0, 0), (*RED, 255)), "WEBP", lossless=True), [WHITE, RED]),
        (saved(row("LA", (0, 0), (9, 255))), [WHITE, (9, 9, 9)]),
        (saved(palette_row(), transparency=0), [WHITE, RED]),
        (saved(palette_row(), transparency=b"\x80\xff"), [(127, 127, 127), RED]),
        (saved(palette_row(), "GIF", transparency=0), [WHITE, RED]),
        (saved(row("RGB", (1, 2, 3), RED), transparency=(1, 2, 3)), [WHITE, RED]),
        (saved(row("L", 7, 9), transparency=7), [WHITE, (9, 9, 9)]),
        (saved(row("I;16", 0, 0x8080, 0xFFFF)), [(0, 0, 0), (128, 128, 128), WHITE]),
        (saved(row("I;16", 0x0101, 0x0102), transparency=0x0101), [WHITE, (1, 1, 1)]),
        (saved(row("1", 0, 1)), [(0, 0, 0), WHITE]),
        (saved(row("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), [RED]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_every_kind_of_pixel_becomes_rgb_over_white(data, expected):
    assert list(map(tuple, np.asarray(open_image(data))[0].tolist())) == expected


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "MPO"])
def test_only_the_first_frame_is_read(file_format):
    first, second = Image.new("RGB", (16, 16), "white"), Image.new("RGB", (16, 16), "black")
    data = saved(first, file_format, save_all=True, append_images=[second])
    assert np.asarray(open_image(data)).min() > 250


@pytest.mark.parametrize("data", [b"", b"<svg/>", *(saved(NOISE, each) for each in ("BMP", "TIFF", "ICO"))], ids=len)
def test_no_other_format_is_decoded(data):
    with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF"):
        open_image(data)


@pytest.mark.parametrize("read", [open_image, checked_size])
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused(read, file_format):
    data = saved(NOISE, file_format)
    with pytest.raises(RequestError, match="cut off or damaged"):
        read(data[: len(data) * 3 // 4])


def test_a_png_with_a_changed_byte_is_refused():
    data = bytearray(saved(NOISE, compress_level=0))
    data[-20] ^= 1
    with pytest.raises(RequestError, match="cut off or damaged"):
        checked_size(bytes(data))


def test_a_progressive_jpeg_is_read_unless_it_has_too_many_scans():
    data = saved(NOISE, "JPEG", progressive=True)
    assert checked_size(data) == NOISE.size
    last_scan, end = data[data.rindex(b"\xff\xda") : -2], data[-2:]
    with pytest.raises(RequestError, match="more than 1,000 scans"):
        checked_size(data[:-2] + last_scan * 1000 + end)


@pytest.mark.parametrize("size", [(8193, 8192), (70_000, 1), (60_000, 60_000)])
def test_the_pixels_are_counted_before_they_are_decoded(size, monkeypatch):
    data = saved(NOISE)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(RequestError, match="pixels but the limit is 67,108,864"):
        open_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_a_file_over_the_limit_is_refused():
    with pytest.raises(RequestError, match="over the limit of 20 MiB"):
        open_image(saved(NOISE) + bytes(MAX_IMAGE_BYTES))
