"""Images as Python programs hold them, in the parts that users of OpenAI's client, vLLM and Transformers write."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from os import PathLike, fspath
from typing import Any

from llm_engine.spec.errors import RequestError
from llm_engine.text.chat_images import naming_part
from llm_engine.text.messages import IMAGE_TYPES, attached_image

SOURCE_KEYS = ("image_url", "image_pil", "image", "url", "path")
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def with_attached_images(messages: Sequence[Any]) -> tuple[list[Any], dict[str, bytes]]:
    """Return the messages with every image as an `image_url` part, and the files of those that are not URLs."""
    turns, files = list(messages), dict[str, bytes]()
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple):
            parts = [_part(part, files, f"messages[{index}].content[{at}]") for at, part in enumerate(content)]
            turns[index] = {**message, "content": parts}
    return turns, files


def _part(part: Any, files: dict[str, bytes], param: str) -> Any:
    if not isinstance(part, Mapping) or part.get("type") not in (*IMAGE_TYPES, "image_pil"):
        return part
    source = next((part[key] for key in SOURCE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None and isinstance(part.get("base64"), str):
        source = f"data:;base64,{part['base64']}"
    # A string is never read as a path, since a program may pass on the messages that others send it.
    if isinstance(source, str | None):
        return {"type": "image_url", "image_url": source}
    with naming_part(param):
        return attached_image(image_file(source), files)


def image_file(source: object) -> bytes:
    """Return the file of bytes, a path or a PIL image. Raise RequestError."""
    from PIL import Image, ImageOps  # A client that sends only text need not import Pillow.

    from llm_engine.vision.files import MAX_IMAGE_BYTES, check_file_size

    try:
        if isinstance(source, bytes | bytearray | memoryview):
            file = bytes(source)
        elif isinstance(source, PathLike):
            with open(fspath(source), "rb") as opened:
                file = opened.read(MAX_IMAGE_BYTES + 1)
        elif isinstance(source, Image.Image):
            upright = ImageOps.exif_transpose(source)
            file = _saved(upright if upright.mode in PNG_MODES else upright.convert("RGBA"), "PNG", compress_level=1)
            if len(file) > MAX_IMAGE_BYTES and not upright.has_transparency_data:  # as a large photo is
                file = _saved(upright.convert("RGB"), "JPEG", quality=95, subsampling=0)
        else:
            problem = f"an image is a URL, bytes, a pathlib.Path or a PIL image, and not {type(source).__name__}"
            raise RequestError("invalid_request", problem)
    except (OSError, ValueError) as error:
        raise RequestError("invalid_request", f"the image cannot be read: {error}") from None
    check_file_size(len(file))
    return file


def _saved(image: Any, file_format: str, **options: int) -> bytes:
    file = BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
