"""The console's files, which hold nothing of the cluster and so need no key."""

import mimetypes
from functools import cache
from importlib.resources import files
from typing import NamedTuple

# The page loads only its own files, calls only its own cluster, and cannot turn a string into markup.
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class StaticFile(NamedTuple):
    content: bytes
    media_type: str


@cache
def static_files() -> dict[str, StaticFile]:
    """Return the files by their names. They are read at the first visit."""
    return {
        path.name: StaticFile(path.read_bytes(), mimetypes.guess_type(path.name)[0] or "text/plain")
        for path in files(__package__).joinpath("static").iterdir()
    }
