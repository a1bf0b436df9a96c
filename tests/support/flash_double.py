"""Stands in for flash-attn 2.8 where there is no GPU: its signature, its checks and its documented arithmetic."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch


def install_flash_double(monkeypatch):
    module = module_from_spec(ModuleSpec("flash_attn", None))
    module.flash_attn_varlen_func = flash_attn_varlen_func
    monkeypatch.setitem(sys.modules, "flash_attn", module)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    assert dropout_p == 0 and alibi_slopes is None and not return_attn_probs, "the double does not cover these"
    assert q.dtype in (torch.float16, torch.bfloat16) and k.dtype == v.dtype == q.dtype
    assert all(each.device == q.device and each.stride(-1) == 1 for each in (k, v, block_table))
    (tokens, heads, head_dim), (blocks, page, kv_heads, key_dim) = q.shape, k.shape
    assert v.shape == k.shape and key_dim == head_dim and heads % kv_heads == 0
    assert head_dim <= 256 and head_dim % 8 == 0
    assert page % 256 == 0
    assert block_table.dtype == torch.int32 and block_table.ndim == 2 and len(block_table) > 0
    assert block_table.min() >= 0 and block_table.max() < blocks
    for starts, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and starts.device == q.device
        assert starts.shape == (len(block_table) + 1,) and starts[0] == 0
        assert type(longest) is int and longest == starts.diff().max()
    assert cu_seqlens_q[-1] == tokens and max_seqlen_k <= block_table.shape[1] * page
    assert type(causal) is bool and type(softcap) is float and all(type(side) is int for side in window_size)

    left, right = window_size[0], 0 if causal else window_size[1]
    outputs = []
    for queries, length, table in zip(q.split(cu_seqlens_q.diff().tolist()), cu_seqlens_k.diff(), block_table):  # noqa: B905
        keys, values = (
            each[table].flatten(0, 1)[:length].float().repeat_interleave(heads // kv_heads, 1).transpose(0, 1)
            for each in (k, v)
        )
        scores = queries.float().transpose(0, 1) @ keys.mT * (softmax_scale or head_dim**-0.5)
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        # The mask is aligned with the bottom right corner, and both ends of the window are included.
        ahead = torch.arange(length) - torch.arange(length - len(queries), length)[:, None]
        allowed = ((ahead <= right) | (right < 0)) & ((ahead >= -left) | (left < 0))
        values = values.where(allowed.any(0)[:, None], 0)  # a pool on the CPU is not cleared
        outputs.append((scores.where(allowed, -torch.inf).softmax(-1) @ values).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)
