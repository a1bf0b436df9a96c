"""Choose each token's experts, and list the choices of each expert, without the host's learning of either."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUPING_BLOCK = 1024
_LOWEST = tl.constexpr(-3e38)


class ExpertGroups(NamedTuple):
    """A choice is numbered `token * top_k + rank`. A token takes an expert at most once, so each row has room."""

    counts: Tensor  # int32 [experts]
    choices: Tensor  # int32 [experts, tokens]; a row holds its count of choices, in ascending order


def choose_by_logits(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Return each token's best experts and their softmax weights, both [tokens, top_k]. The lower expert wins a tie.

    `logits` is [tokens, experts], and may be some columns of a wider tensor.
    """
    tokens, experts = logits.shape
    chosen = torch.empty(tokens, top_k, dtype=torch.int32, device=logits.device)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    sizes = logits.stride(0), experts, triton.next_power_of_2(experts), top_k
    _choose_by_logits[(tokens,)](logits, chosen, weights, *sizes, renormalize, num_warps=1)
    return chosen, weights


def group_by_expert(chosen: Tensor, experts: int) -> ExpertGroups:
    """Group the choices of a contiguous [tokens, top_k]."""
    groups = ExpertGroups(*(chosen.new_empty(shape, dtype=torch.int32) for shape in (experts, (experts, len(chosen)))))
    _group_by_expert[(experts,)](chosen, *groups, len(chosen), chosen.shape[1], _GROUPING_BLOCK)
    return groups


@triton.jit
def _choose_by_logits(
    logits: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    own = tl.load(logits + token * STRIDE + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    # Even where the logits are not finite, the choices must be distinct experts. The weights then carry the NaN on.
    left = tl.where(experts < EXPERTS, tl.where(own > _LOWEST, own, _LOWEST), float("-inf"))
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(left, 0)
        ranks, left = tl.where(is_best, rank, ranks), tl.where(is_best, float("-inf"), left)
    shares = tl.exp(own - tl.max(own))
    total = tl.sum(shares * (ranks < TOP_K) if RENORMALIZE else shares)
    tl.store(chosen + token * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, shares / total, ranks < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def _group_by_expert(
    chosen: tl.tensor, counts: tl.tensor, choices: tl.tensor, tokens: int, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program lists the choices of one expert."""
    expert, count = tl.program_id(0), 0
    for first in range(0, tokens * TOP_K, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + numbers, numbers < tokens * TOP_K, -1) == expert
        tl.store(choices + expert * tokens + count + tl.cumsum(is_own.to(tl.int32)) - 1, numbers, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)
