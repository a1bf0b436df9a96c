"""Read and write pins.json, in which pinned and warmed prompts outlive the router."""

from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

from llm_engine.spec.errors import RequestError, StartError

FORMAT_VERSION = 1


class Pin(msgspec.Struct, frozen=True, omit_defaults=True):
    weights_id: str  # Token ids mean nothing to another model.
    cache_salt: str
    token_ids: tuple[int, ...]
    adapter: str = ""  # as in `EngineRequest`

    @property
    def id(self) -> str:
        """The id follows from the content, so it is the same after a restart."""
        return sha256(msgspec.json.encode(self)).hexdigest()[:12]


class Prefix(NamedTuple):
    """The start of a prompt, by its length and its digest in a token chain without a tenant."""

    tokens: int
    digest: bytes


class PinFile(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    pins: list[Pin]
    warmed: list[Prefix] = []  # oldest first


def read_pins(path: Path | None) -> PinFile:
    if not path or not path.exists():
        return PinFile(FORMAT_VERSION, [])
    try:
        content = msgspec.json.decode(path.read_bytes(), type=PinFile)
    except msgspec.DecodeError as error:
        raise StartError(f"{path} is damaged ({error}); delete it to start without pins") from None
    if content.version > FORMAT_VERSION:
        raise StartError(f"{path} was written by a newer clusterctl; upgrade, or delete it to start without pins")
    return content


def write_pins(path: Path, pins: list[Pin], warmed: list[Prefix]) -> None:
    draft = path.with_suffix(".new")
    try:
        draft.touch(mode=0o600)
        draft.write_bytes(msgspec.json.encode(PinFile(FORMAT_VERSION, pins, warmed)))
        draft.replace(path)
    except OSError as error:
        raise RequestError("internal_error", f"cannot write {path}: {error.strerror}; no pin was changed") from None
