"""Keeps on disk what is slow to learn about a checkpoint."""

import json
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar
from uuid import uuid4

import msgspec

from llm_engine.spec.errors import StartError
from llm_engine.spec.folders import cache_folder

T = TypeVar("T")
_VERSION = 1  # of the files' format


def remembered(topic: str, key: object, kind: type[T], compute: Callable[[], T]) -> T:
    """What `compute` gave before for this `key`, which must be JSON and cover all that the result depends on."""
    path = cache_folder() / topic / sha256(json.dumps([_VERSION, key], sort_keys=True).encode()).hexdigest()
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    value = compute()
    draft = path.with_suffix(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(path)
    except OSError as error:
        raise StartError(f"cannot write to {path.parent} ({error.strerror}); set CLUSTERCTL_CACHE") from error
    return value
