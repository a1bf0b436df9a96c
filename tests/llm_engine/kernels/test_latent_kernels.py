"""The latent cache has the latent's own size, and its kernels give the same bits however their work is divided."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kv_store.buffer import KVBuffer
from kv_store.connectors.file import FileConnector
from kv_store.keys import name_chunks
from kv_store.spec import StoreSpec
from llm_engine.backends.cpu.decoder import CompiledDecoder
from llm_engine.backends.cpu.host import host_arithmetic, instructions_for
from llm_engine.backends.cpu.pages import PagedKV
from llm_engine.backends.torch.pool import TorchPool
from llm_engine.backends.torch.staging import open_staging
from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.cache.spec import CHUNK_TOKENS, Latent
from llm_engine.checkpoint.files import read_config
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.describe import describe
from llm_engine.spec.batch import ChunkSlots
from llm_engine.spec.chain import TokenChain
from node_runtime.kv_transfer.copier import KVCopier
from tests.support import reference
from tests.support.families import plan
from tests.support.latent_families import latent_checkpoint
from tests.support.local_cluster import random_prompt
from tests.support.stepping import Tables, model_logprobs
from tests.support.triton_kernels import on_each_device

pytestmark = pytest.mark.slow
# Transformers' defaults are the published models: their layers, and the channels of a latent with its rotary key.
PUBLISHED = {"deepseek_v3": (61, 512 + 64), "glm4_moe_lite": (47, 512 + 64), "mistral4": (36, 256 + 64)}
# The longer one gives a strand a second segment, in any type.
SEQUENCES = [random_prompt(length) for length in (21, 1060)]
# No size fills a vector or a panel, the latent ends within a pair, and one task cannot take all of a token's heads.
AWKWARD = {
    "num_attention_heads": 67,
    "num_key_value_heads": 67,
    "kv_lora_rank": 71,
    "q_lora_rank": 13,
    "qk_nope_head_dim": 9,
    "qk_rope_head_dim": 6,
    "v_head_dim": 5,
    "num_hidden_layers": 1,
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_token_takes_the_size_of_its_latents_in_each_pool_and_in_a_stored_chunk(family, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    caches = describe(read_config(family, tmp_path), has_weights=False).caches
    layers, channels = PUBLISHED[family]
    blocks = CHUNK_TOKENS // 16
    for kind, item_bytes in (("bfloat16", 2), ("int8", 1)):
        layout = KVLayout(caches, "bfloat16", int8=kind == "int8")
        pool = PagedKV(instructions_for(host_arithmetic("bfloat16")), layout, blocks - 1)  # and the null block
        in_torch = TorchPool(SimpleNamespace(layout=layout, device="cpu", num_blocks=blocks - 1))
        buffer = KVBuffer(FileConnector(StoreSpec((tmp_path / kind).as_uri(), 1 << 30, timeout_s=60)), 60)
        [chunk] = name_chunks("", layout, TokenChain(range(CHUNK_TOKENS)), Roi(0, 0, CHUNK_TOKENS))
        slots = {chunk: np.arange(CHUNK_TOKENS, dtype=np.int32)}
        assert KVCopier([buffer], pool).copy_chunks(0, "publish", slots) == [None]
        [stored] = (tmp_path / kind).rglob("*.kv")
        for size_bytes in (pool.memory().nbytes, in_torch._slots.nbytes, stored.stat().st_size):
            assert 1 <= size_bytes / (CHUNK_TOKENS * layers * channels * item_bytes) < 1.05


def open_model(config, threads=1):
    """Every slot of the pool starts as a stale NaN, which must never reach a result."""
    model, slots = CompiledDecoder(config, CoreShare(threads)), np.arange((config.num_blocks + 1) * 16, dtype=np.int32)
    model.kv.write(0, slots, range(1), memoryview(b"\xff" * len(slots) * config.layout.token_bytes))
    return closing(model)


def run(config, chunk, threads=1):
    with open_model(config, threads) as model:
        return np.concatenate(model_logprobs(model, config, SEQUENCES, chunk))


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "kv_cache_dtype": "int8"}, {"instruction_set": "generic"}],
    ids=["float32", "bfloat16", "int8", "generic"],
)
def test_awkward_sizes_equal_transformers_and_no_bit_depends_on_the_steps(options):
    folder = latent_checkpoint(dtype="bfloat16", **AWKWARD)
    config = plan(folder, token_budget=256, **options)
    whole = run(config, chunk=200)
    exact = np.concatenate([reference.logprobs(folder, each) for each in SEQUENCES])
    if config.layout.dtype == "float32":
        assert np.abs(whole - exact).max() < 1e-3
    else:
        theirs = np.concatenate([reference.logprobs(folder, each, "bfloat16") for each in SEQUENCES])
        assert np.abs(whole - exact).mean() < (2 if config.layout.int8 else 1) * np.abs(theirs - exact).mean()
    assert np.array_equal(run(config, chunk=7, threads=2), whole)  # Each strand is a task.

    tables, data = Tables(config, 2, 80), memoryview(bytearray(70 * config.layout.token_bytes))
    with open_model(config) as sender, open_model(config) as receiver:
        logits = sender.forward(tables.batch({0: range(80)}, [SEQUENCES[1]]))
        assert sender.kv.read(0, tables.slots(0, 0, range(70)), range(1), data)
        receiver.kv.write(0, tables.slots(1, 0, range(70)), range(1), data)
        rest = replace(tables.batch({1: range(70, 80)}, SEQUENCES), logit_rows=np.array([2, 9], np.int32))
        assert np.array_equal(receiver.forward(rest), logits[[72, 79]])


@on_each_device
@pytest.mark.parametrize("int8", [False, True])
def test_staged_latents_have_the_plain_bytes_and_either_part_can_spoil_a_chunk(device, int8):
    layout = KVLayout((Latent(1, 40, rank=32),) * 2, "bfloat16", int8=int8)
    pool = TorchPool(SimpleNamespace(layout=layout, device=device, num_blocks=2))
    stager = open_staging(layout, pool._slots, pool)
    keys = torch.randn(48, 1, 40, device=device).bfloat16()
    keys[20, 0, 3] = keys[40, 0, 35] = torch.inf
    pool.store(1, torch.arange(48, device=device), keys, keys[..., :32])
    pool._slots.cpu()  # This waits for the GPU.
    chunks = [ChunkSlots(0, slots, range(1)) for slots in np.split(np.arange(48, dtype=np.int32), 3)]
    staged = stager.stage(chunks)
    assert staged.gather() == [True, False, False]
    for chunk, payload in zip(chunks, staged.payloads, strict=True):
        assert pool.read(*chunk, memoryview(plain := bytearray(len(payload)))) == (chunk is chunks[0])
        assert plain == bytes(payload)
