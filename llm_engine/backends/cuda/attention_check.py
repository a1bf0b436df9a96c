"""At start, attention is checked by itself too, on contexts that are too long to compute with the whole model."""

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.cuda.self_check import Results, probe_batch
from llm_engine.backends.cuda.step import GpuAttention
from llm_engine.backends.torch.attention.paging import contexts
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import PROBE_TOKENS

_LONG_CONTEXT = 8300  # It is past most windows, and takes every split of attention.
_CHUNK_TOKENS = 40


def attention_results(config: EngineConfig, attention: GpuAttention, heads: int) -> Results:
    """Attend over random KV in each layer group: for a short and a long decode, and for a chunk of a long prompt."""
    layout, kv, end = config.layout, attention.kv, min(_LONG_CONTEXT, config.max_model_len)
    spans = [range(end - 1, end), range(1)][: config.max_num_seqs - 1]
    spans.append(range(max(0, end - min(_CHUNK_TOKENS, config.token_budget - len(spans))), end))
    blocks = min(config.num_blocks, layout.blocks_for(PROBE_TOKENS))
    shape = len(spans), len(layout.groups), layout.blocks_for(end)
    tables = np.random.default_rng(0).integers(1, blocks + 1, shape, np.int32)  # A context has each block many times.
    batch = probe_batch(np.zeros(end, np.int32), spans, tables)
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, layout.dtype)

    def random(tokens: int, heads: int) -> Tensor:
        return torch.randn(tokens, heads, layout.page.head_dim, generator=generator).to(kv.device, dtype)

    size = layout.block_size
    slots = torch.arange(size, (blocks + 1) * size, device=kv.device)
    kv.store(0, slots, random(len(slots), layout.kv_heads), random(len(slots), layout.kv_heads))
    queries, scale = random(len(batch.token_ids), heads), 2 * layout.page.head_dim**-0.5
    attention.begin(batch)
    for index, group in enumerate(layout.groups):
        attended = attention.attend_stored(group.layers[0], queries, scale, None)
        for context in contexts(batch, index, layout):
            seen = torch.arange(context.start, context.end, device=kv.device)
            own_blocks = torch.tensor(context.blocks, device=kv.device)[seen // size - context.start // size]
            keys, values = kv.gather(0, own_blocks * size + seen % size)
            own = queries[context.queries].float().unflatten(1, (layout.kv_heads, -1))
            distances = seen[-len(own) :, None] - seen
            is_hidden = (distances < 0) | (distances >= (group.window or context.end))
            scores = torch.einsum("qhsd,khd->hsqk", own * scale, keys).masked_fill_(is_hidden, -torch.inf)
            expected = torch.einsum("hsqk,khd->qhsd", scores.softmax(-1), values)
            yield attended[context.queries].flatten(1), expected.flatten(1)
