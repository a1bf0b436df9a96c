import errno
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import numpy as np
import pytest

from llm_engine.backends.cpu.codegen import jit
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.disk_cache import cached_bytes
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from llm_engine.text.tokenizer import prepare_tokenizer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.stepping import model_logprobs

DAMAGE = {
    "zeroed": lambda data: data[: len(data) // 3] + bytes(len(data) // 3) + data[len(data) // 3 * 2 :],
    "one bit": lambda data: data[:3] + bytes([data[3] ^ 1]) + data[4:],
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "extended": lambda data: data + b"\0",
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.mark.parametrize("before", [None, b"damaged"])
def test_one_of_many_callers_writes_and_all_see_the_whole_file(cache, before):
    writers = []
    if before:
        (cache / "a.v2").write_bytes(before)

    def make():
        writers.append(1)
        yield b"first half, "
        time.sleep(0.1)
        yield b"second half"

    with ThreadPoolExecutor(6) as pool:
        contents = set(pool.map(lambda _: bytes(cached_bytes("a", make)), range(6)))
    assert (contents, len(writers)) == ({b"first half, second half"}, 1)
    assert [path.name for path in cache.iterdir()] == ["a.v2"]


def test_what_a_killed_writer_left_is_not_kept(cache):
    (cache / "a.partial").write_bytes(b"left over from before")
    assert cached_bytes("a", lambda: [b"new"]) == b"new"


def test_a_full_disk_is_named_and_its_space_given_back(cache):
    def make():
        yield bytes(100_000)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StartError, match=r"No space left.*CLUSTERCTL_CACHE"):
        cached_bytes("a", make)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_made_again(cache, damage, caplog):
    content = bytes(range(1, 200))
    cached_bytes("a", lambda: [content])
    assert cached_bytes("a", lambda: [b"not made"]) == content
    (cache / "a.v2").write_bytes(DAMAGE[damage]((cache / "a.v2").read_bytes()))
    assert cached_bytes("a", lambda: [b"made again"]) == b"made again"
    assert "a.v2 is damaged" in caplog.text


def test_a_file_under_the_name_of_another_is_made_again(cache):
    cached_bytes("a", lambda: [b"of a"])
    (cache / "a.v2").rename(cache / "b.v2")
    assert cached_bytes("b", lambda: [b"of b"]) == b"of b"


@pytest.mark.slow
def test_a_model_gives_the_same_answer_after_every_file_of_its_cache_is_damaged(cache):
    def start():
        jit._load.cache_clear()
        config = plan_engine(EngineOptions(str(tiny_checkpoint()), device="cpu", num_blocks=8))
        with closing(load_model(config, CoreShare(1))) as model:
            return config, prepare_tokenizer(config), model_logprobs(model, config, [[5, 6, 7, 8]], 4)[0]

    config, tokenizer, logprobs = start()
    intact = {path: path.read_bytes() for path in cache.rglob("*.v2")}
    assert {path.parent.name for path in intact} == {"hashes", "kernels", "models", "tokenizers", "weights"}
    for path, data in intact.items():
        path.write_bytes(DAMAGE["zeroed"](data))
    again = start()
    assert again[:2] == (config, tokenizer)
    assert np.array_equal(again[2], logprobs)
    assert all(path.read_bytes() == data for path, data in intact.items())


def test_a_damaged_file_in_the_hubs_cache_is_named(tmp_path):
    weights, folder = (tiny_checkpoint() / "model.safetensors").read_bytes(), tmp_path / "snapshot"
    blob = tmp_path / "blobs" / sha256(weights).hexdigest()
    for each in (folder, blob.parent):
        each.mkdir()
    (folder / "config.json").symlink_to(tiny_checkpoint() / "config.json")
    (folder / "model.safetensors").symlink_to(blob)
    blob.write_bytes(weights)
    assert open_checkpoint("model", folder).weights_id == open_checkpoint("model", tiny_checkpoint()).weights_id
    blob.write_bytes(weights[:-64] + bytes(64))
    with pytest.raises(StartError, match=f"{blob} in the hub's cache is damaged"):
        open_checkpoint("model", folder)
