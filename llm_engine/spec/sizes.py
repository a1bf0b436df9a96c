"""Read the sizes that users write, and write those that they read."""

import re

_MAX_SIZE_BYTES = 1 << 50


def parse_size(text: str) -> int:
    """Return the bytes in a size such as 4GiB, 500MB or 1048576. Raise ValueError if it is not one."""
    from pydantic import ByteSize, TypeAdapter, ValidationError  # A worker has no other use for it.

    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
    except (ValidationError, OverflowError):
        size_bytes = 0
    if not 0 < size_bytes <= _MAX_SIZE_BYTES or not re.fullmatch(
        r"\s*[0-9]+(\.[0-9]+)? ?([kmgt]i?)?b?\s*", text, re.IGNORECASE
    ):
        raise ValueError(f"{text!r} is not a size; write one such as 4GiB or 500MB")
    return size_bytes


def format_size(size_bytes: int) -> str:
    """Write a size for people to read, such as `1.5 GiB`."""
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.1f} MiB"
