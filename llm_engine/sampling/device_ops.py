"""The sampler's arithmetic in torch, for many rows at once.

Each function follows its namesake on the host, down to which of two equal scores wins. None reads a tensor's values on
the host, and no shape depends on them, so a GPU queues all this work behind the step that makes the logits.
"""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.sampling.distribution import BUCKET_SIZE
from llm_engine.sampling.logprobs import MIN_LOGPROB
from llm_engine.sampling.penalties import MAX_SCORE

_MAX_TOP_K = 1024  # For more than this many, a whole sort is quicker than a selection.


def penalize(scores: Tensor, indices: Tensor, counts: Tensor, penalties: Tensor) -> None:
    """Penalise the flat `scores` at `indices`. `penalties` is [indices, 3 (repetition, frequency, presence)]."""
    repetition, frequency, presence = penalties.unbind(1)
    values = scores.index_select(0, indices).double()
    values = torch.where(values > 0, values / repetition, values * repetition).clamp_(-MAX_SCORE, MAX_SCORE)
    values -= frequency * counts + presence * (counts > 0)
    scores.index_copy_(0, indices, values.clamp_(-MAX_SCORE, MAX_SCORE).float())


def apply_masks(scores: Tensor, masks: Tensor) -> Tensor:
    """Bar the tokens whose bit is clear in `masks`, which is uint8 [rows, vocab / 8] with the lowest bit first."""
    bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


def avoid(scores: Tensor, indices: Tensor) -> None:
    """Bar the tokens at these indices of the flattened scores, except in a row that has no other token left."""
    flat = scores.view(-1)
    saved = flat.index_select(0, indices)
    flat.index_fill_(0, indices, -torch.inf)
    has_others = (scores.amax(1) > -torch.inf).index_select(0, indices // scores.shape[1])
    flat.index_copy_(0, indices, saved.masked_fill_(has_others, -torch.inf))


def largest(values: Tensor, count: int) -> Tensor:
    """Return the ids of each row's `count` largest values, best first. Of equal values, the lowest id wins."""
    values = values + 0.0  # This turns -0.0 into 0.0.
    if count > _MAX_TOP_K or count == values.shape[1]:
        return values.sort(dim=1, descending=True, stable=True).indices[:, :count]
    # `topk` breaks ties as it likes, so each key holds a float's bits, made to order as integers, and then the id.
    bits = values.view(torch.int32)
    ids = torch.arange(values.shape[1], device=values.device)
    return torch.add(-ids, bits ^ (bits >> 31 & 0x7FFFFFFF), alpha=1 << 32).topk(count).indices


def keep_top_k(weights: Tensor, scores: Tensor, counts: Tensor, max_count: int) -> Tensor:
    """Zero all but the weights of each row's best scores. `counts` is [rows, 1], and at most `max_count`."""
    return _keep_down_to(weights, scores, largest(scores, max_count).gather(1, counts - 1))


def keep_top_p(weights: Tensor, top_p: Tensor, max_count: int) -> Tensor:
    """Zero all but the fewest weights that make up each row's `top_p`. No row has more than `max_count` above 0."""
    if weights.is_cuda and max_count > _MAX_TOP_K:
        from llm_engine.sampling.nucleus_kernel import keep_nucleus  # Only a CUDA build of torch brings Triton.

        return keep_nucleus(weights.contiguous(), top_p)
    ids = largest(weights, max_count)
    ends = weights.gather(1, ids).cumsum(1, dtype=torch.float64)
    last = (ends < top_p * ends[:, -1:]).sum(1, keepdim=True).clamp_(max=max_count - 1)
    return _keep_down_to(weights, weights, ids.gather(1, last))


def sample_tokens(weights: Tensor, quantiles: Tensor) -> Tensor:
    """Return the token at each row's quantile of the cumulative distribution, in id order. `quantiles` is [rows, 1]."""
    size = min(BUCKET_SIZE, weights.shape[1])
    buckets = functional.pad(weights, (0, -weights.shape[1] % size)).unflatten(1, (-1, size))
    totals = buckets.sum(2).double()
    bucket, past_end = _locate(totals, quantiles)
    within = 1 + past_end / totals.gather(1, bucket)
    index, _ = _locate(buckets.gather(1, bucket[:, :, None].expand(-1, 1, size))[:, 0].double(), within.clamp_(min=0))
    return torch.add(index, bucket, alpha=size)[:, 0]


def logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the logprobs of the tokens `ids`, [rows, any number], in float64."""
    shifted = logits - logits.amax(1, keepdim=True)
    chosen = shifted.gather(1, ids).double()
    return (chosen - shifted.exp_().sum(1, keepdim=True).double().log()).clamp_(min=MIN_LOGPROB)


def _keep_down_to(weights: Tensor, values: Tensor, last_ids: Tensor) -> Tensor:
    """Zero the weights of the tokens that rank, by `values`, below each row's token of `last_ids`."""
    threshold = values.gather(1, last_ids)
    ids = torch.arange(values.shape[1], device=values.device)
    return weights.masked_fill((values < threshold) | ((values == threshold) & (ids > last_ids)), 0)


def _locate(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Find the weight, never one of 0, that covers each quantile, and the (negative) distance from its end."""
    ends = weights.cumsum(1).masked_fill_(weights == 0, 0)
    total = ends.amax(1, keepdim=True)
    target = quantiles.clamp(max=1 - 2**-52) * total
    index = (ends > target).max(1, keepdim=True).indices
    return index, target - ends.gather(1, index)
