"""A stored chunk is a 64-byte header followed by the payload."""

import struct

from xxhash import xxh3_128

from kv_store.connector import Failure

MAGIC = b"CCKV"
VERSION = 1
_HEADER = struct.Struct("<4sI32sQ16s")  # magic, version, key, payload bytes, the payload's XXH3-128


def stored_bytes(payload_bytes: int) -> int:
    return _HEADER.size + payload_bytes


def payload_of(value: memoryview) -> memoryview:
    return value[_HEADER.size :]


def write_header(key: bytes, value: memoryview) -> None:
    """Write the header of a value whose payload is already in place."""
    payload = payload_of(value)
    _HEADER.pack_into(value, 0, MAGIC, VERSION, key, len(payload), _checksum(payload))


def check(key: bytes, value: memoryview) -> Failure | None:
    """Return why the value's payload must not be used for `key`, or None if it is intact."""
    if len(value) < _HEADER.size:
        return Failure("damaged", "the chunk is shorter than its header")
    magic, version, stored_key, payload_bytes, checksum = _HEADER.unpack_from(value)
    if magic != MAGIC:
        return Failure("damaged", "the value is not a chunk")
    if version != VERSION:
        return Failure("missing", f"the chunk has format version {version}, not {VERSION}")
    if stored_key != key or stored_bytes(payload_bytes) != len(value):
        return Failure("damaged", "the chunk's header names another key or size")
    if checksum != _checksum(payload_of(value)):
        return Failure("damaged", "the chunk's checksum does not match")
    return None


def _checksum(payload: memoryview) -> bytes:
    hasher = xxh3_128()
    hasher.update(payload)  # `update` releases the GIL.
    return hasher.digest()
