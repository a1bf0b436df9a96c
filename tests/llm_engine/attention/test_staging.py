"""Chunks that are gathered and scattered in batches have the bytes of the pool's plain copies."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kv_store.buffer import KVBuffer
from kv_store.connectors.file import FileConnector
from kv_store.keys import name_chunks
from kv_store.spec import StoreSpec
from llm_engine.backends.torch import staging
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.backends.torch.staging import Stager, open_staging
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.spec.batch import ChunkSlots
from llm_engine.spec.chain import TokenChain
from node_runtime.kv_transfer import copier
from tests.support.triton_kernels import compile_ahead_of_time, on_each_device, recorded_launches

BLOCKS, TOKENS = 12, 70


def make_pool(device, dtype="bfloat16", filled=True):
    """The pool has three layer groups, of which the last is short of a layer. It stages on any device."""
    caches = tuple(KV(2, 24, window) for window in (None, None, 99, 99, 99))
    layout = KVLayout(caches, "float16" if dtype == "int8" else dtype, int8=dtype == "int8")
    pool = TorchPool(SimpleNamespace(layout=layout, device=device, num_blocks=3 * BLOCKS))
    pool._stager = open_staging(layout, pool._slots.zero_(), pool)
    assert pool._stager
    slots = torch.arange(pool._slots.shape[2], device=device)
    for place in range(layout.group_size * filled):
        pool.store(place, slots, *torch.randn(2, len(slots), 2, 24, device=device, dtype=getattr(torch, layout.dtype)))
    if device == "cuda":
        torch.cuda.synchronize()
    return pool, layout


def read(pool, place, size_bytes):
    finite = pool.read(*place, memoryview(data := bytearray(size_bytes)))
    return bytes(data), finite


@on_each_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
def test_one_launch_gathers_or_scatters_chunks_of_any_shape(device, dtype):
    (source, layout), (target, _) = make_pool(device, dtype), make_pool(device, dtype, filled=False)
    slots = np.split(np.random.default_rng(0).permutation(16 * BLOCKS).astype(np.int32), [40, 41, 60])
    places = [
        ChunkSlots(0, slots[0], range(2)),
        ChunkSlots(1, slots[1], range(1, 2)),
        ChunkSlots(2, slots[2], range(1)),
    ]
    infinite = torch.full((2, 1, 2, 24), torch.inf, device=device, dtype=getattr(torch, layout.dtype))
    source.store(1, torch.tensor(slots[1], device=device).long(), *infinite)
    source._slots.cpu()  # This waits for the GPU.

    with recorded_launches() as launches:
        leaving = source.stage(places)
        finite = leaving.gather()
        arriving = target.stage([places[0]._replace(slots=np.where(np.arange(40) < 33, slots[0], -1)), *places[1:]])
        for payload, data in zip(arriving.payloads, leaving.payloads, strict=True):
            payload[:] = data
        arriving.scatter([0, 2])
    assert len(launches) == 2
    assert finite == [True, False, True]
    for place, payload, is_finite in zip(places, leaving.payloads, finite, strict=True):
        assert read(source, place, len(payload)) == (bytes(payload), is_finite)

    expected = torch.zeros_like(target._slots)
    expected[:, :, slots[0][:33].tolist()] = source._slots[:, :, slots[0][:33].tolist()]
    expected[:1, :, slots[2].tolist(), :1] = source._slots[:1, :, slots[2].tolist(), :1]
    assert torch.equal(target._slots, expected)


@on_each_device
def test_a_staged_hand_off_stores_the_plain_bytes_and_fails_only_the_bad_chunks(device, tmp_path, monkeypatch):
    (source, layout), (target, _) = make_pool(device), make_pool(device, filled=False)
    chunks = [name_chunks("", layout, TokenChain(range(TOKENS)), roi)[0] for roi in layout.needed_rois(TOKENS)]
    monkeypatch.setattr(copier, "STAGING_BUFFER_BYTES", 4 * chunks[0].payload_bytes)
    slots = {c: np.arange(c.roi.start, c.roi.end, dtype=np.int32) + 16 + 80 * c.roi.group for c in chunks}
    source._slots[0, 1, int(slots[chunks[1]][3]), 1, 7] = torch.nan
    source._slots.cpu()  # This waits for the GPU.
    buffer = KVBuffer(FileConnector(StoreSpec(tmp_path.as_uri(), 1 << 30, timeout_s=60)), 60)

    published = copier.KVCopier([buffer], source).copy_chunks(0, "publish", slots)
    loaded = copier.KVCopier([buffer], target).copy_chunks(0, "load", slots)
    assert [failure and failure.kind for failure in published] == [None, "unreadable", None, None, None, None]
    assert [failure and failure.kind for failure in loaded] == [None, "missing", None, None, None, None]
    stored = {}
    buffer.get(chunks, lambda chunk, data: stored.update({chunk: bytes(data)}))
    for chunk, failure in zip(chunks, loaded, strict=True):
        place, size = (chunk.roi.group, slots[chunk], range(2)), chunk.payload_bytes
        expected = bytes(size) if failure else read(source, place, size)[0]
        assert read(target, place, size)[0] == expected == stored.get(chunk, expected)


@on_each_device
def test_a_store_that_hangs_leaves_buffers_to_the_other_and_every_buffer_comes_back(device, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "STAGING_BYTES", 2 * staging.STAGING_BUFFER_BYTES)
    monkeypatch.setattr(copier, "STAGING_BUFFER_BYTES", 1)  # Each chunk then takes a buffer.
    pool, layout = make_pool(device)
    chunks = [name_chunks("", layout, TokenChain(range(TOKENS)), roi)[0] for roi in layout.needed_rois(TOKENS)][:3]
    slots = {chunk: np.arange(chunk.roi.start, chunk.roi.end, dtype=np.int32) + 16 for chunk in chunks}
    entered, released = threading.Event(), threading.Event()

    def hang_and_fail(chunks, fill):
        entered.set()
        released.wait(60)
        raise OSError

    sound = KVBuffer(FileConnector(StoreSpec(tmp_path.as_uri(), 1 << 30, timeout_s=60)), 60)
    subject = copier.KVCopier([SimpleNamespace(put=hang_and_fail), sound], pool)
    with ThreadPoolExecutor(1) as thread:
        hanging = thread.submit(subject.copy_chunks, 0, "publish", slots)
        entered.wait(60)
        assert subject.copy_chunks(1, "publish", slots) == [None] * 3 and not hanging.done()
        released.set()
    assert all(hanging.result())
    assert pool._stager.free_buffers.qsize() == pool.staging_buffers == 2


@on_each_device
def test_a_kernel_that_moves_other_bytes_steps_aside_with_a_warning(device, monkeypatch, caplog):
    pool, layout = make_pool(device, filled=False)
    monkeypatch.setattr(Stager, "scatter", lambda *_: None)
    assert open_staging(layout, pool._slots, pool) is None
    assert "failed its check" in caplog.text
    assert not pool._slots.any()


@pytest.mark.slow
def test_the_kernel_compiles_for_ampere_and_hopper():
    layout = KVLayout((KV(8, 128),), "bfloat16")
    stager = Stager(layout, torch.zeros(1, 2, 64, 8, 128, dtype=torch.bfloat16))
    staged = stager.stage([ChunkSlots(0, np.arange(64, dtype=np.int32), range(8))])
    with recorded_launches(run=False) as launches:
        staged.gather()
        staged.scatter([0])
    assert compile_ahead_of_time(launches) == {"_copy_chunks"}
