import struct
import subprocess
import sys
from hashlib import sha256

import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kv_store.chunk_format import check, payload_of, stored_bytes, write_header
from kv_store.keys import chunk_key, name_chunks
from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.cache.spec import KV
from llm_engine.spec.chain import TokenChain

KEY = bytes(range(32))


def encode(payload, key=KEY):
    value = memoryview(bytearray(stored_bytes(len(payload))))
    payload_of(value)[:] = payload
    write_header(key, value)
    return value


def test_the_bytes_of_version_1_never_change():
    header = b"CCKV\x01\0\0\0" + KEY + b"\x05\0\0\0\0\0\0\0" + xxhash.xxh3_128_digest(b"hello")
    assert encode(b"hello") == header + b"hello"
    assert header[-16:].hex() == "b5e9c1ad071b3e7fc779cfaa5e523818"


def test_keys_never_change():
    fields = struct.pack("<5I", 1, 64, 128, 0, 3)
    assert chunk_key("model", KEY, Roi(1, 64, 128), (0, 3)) == sha256(fields + KEY + b"model").digest()
    layout = KVLayout((KV(kv_heads=2, head_dim=8),), "float32")
    (chunk,) = name_chunks("model", layout, TokenChain(range(70), "salt"), Roi(0, 64, 70))
    assert chunk.key.hex() == "d968be5f4181339c8521be8c49fc5e01e8d5482ff451990c191272926b7ab7ff"


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(min_size=1, max_size=300), st.data())
def test_any_flipped_bit_or_lost_byte_is_noticed(payload, data):
    value = encode(payload)
    assert check(KEY, value) is None
    assert check(KEY, value[: data.draw(st.integers(0, len(value) - 1))]) is not None
    value[data.draw(st.integers(0, len(value) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert check(KEY, value) is not None


def test_a_sound_chunk_under_another_key_is_damaged():
    assert check(KEY[::-1], encode(b"hello")).kind == "damaged"


def test_an_unknown_version_is_a_miss():
    value = encode(b"hello")
    value[4] = 2
    assert check(KEY, value).kind == "missing"


def test_the_public_interface_and_the_connectors_import_nothing_heavy():
    script = """
import sys
import kv_store
assert not {"numpy", "msgspec", "pydantic"} & set(sys.modules)
from kv_store.factory import open_connector
for url in ("vineyard:///a", "valkey:///a", "file:///a"):
    open_connector(kv_store.StoreSpec(url, 1))
assert not {"torch", "pandas", "pyarrow", "vineyard", "pydantic"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
