"""These functions are the sampler's arithmetic in torch, for many rows at once.

Each follows its namesake on the host, down to which of two equal scores wins. None reads a tensor's values on the
host, and no shape depends on them, so a GPU queues all this work behind the step that makes the logits.
"""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.sampling.logprobs import LEAST_LOGPROB
from llm_engine.sampling.penalties import MAX_SCORE

_RUN = 256  # The draw's first pass sums this many weights together.
_MOST_TOP_K = 1024  # For more than this many, a whole sort is quicker than a selection.


def penalize(scores: Tensor, places: Tensor, counts: Tensor, penalties: Tensor) -> None:
    """Penalise the flat `scores` at `places`. `penalties` is [places, 3 (repetition, frequency, presence)]."""
    values, (repetition, frequency, presence) = scores.index_select(0, places).double(), penalties.unbind(1)
    values = torch.where(values > 0, values / repetition, values * repetition).clamp_(-MAX_SCORE, MAX_SCORE)
    values -= frequency * counts + presence * (counts > 0)
    scores.index_copy_(0, places, values.clamp_(-MAX_SCORE, MAX_SCORE).float())


def apply_masks(scores: Tensor, masks: Tensor) -> Tensor:
    """Bar the tokens whose bit is clear in `masks`, which is uint8 [rows, vocab / 8] with the lowest bit first."""
    bits = masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


def avoid(scores: Tensor, places: Tensor) -> None:
    """Bar the tokens at these places of the flattened scores, except in a row that has no other token left."""
    flat = scores.view(-1)
    held = flat.index_select(0, places)
    flat.index_fill_(0, places, -torch.inf)
    has_others = (scores.amax(1) > -torch.inf).index_select(0, places // scores.shape[1])
    flat.index_copy_(0, places, held.masked_fill_(has_others, -torch.inf))


def largest(values: Tensor, count: int) -> Tensor:
    """Return the ids of each row's `count` largest values, best first. Of equal values, the lowest id wins."""
    values = values + 0.0  # This turns -0.0 into 0.0.
    if count > _MOST_TOP_K or count == values.shape[1]:
        return values.sort(dim=1, descending=True, stable=True).indices[:, :count]
    # `topk` breaks ties as it likes, so each key holds a float's bits, made to order as integers, and then the id.
    bits, ids = values.view(torch.int32), torch.arange(values.shape[1], device=values.device)
    return torch.add(-ids, bits ^ (bits >> 31 & 0x7FFFFFFF), alpha=1 << 32).topk(count).indices


def keep_top_k(weights: Tensor, scores: Tensor, counts: Tensor, most: int) -> Tensor:
    """Zero all but the weights of each row's best scores. `counts` is [rows, 1], and at most `most`."""
    return _keep_down_to(weights, scores, largest(scores, most).gather(1, counts - 1))


def keep_top_p(weights: Tensor, shares: Tensor, most: int) -> Tensor:
    """Zero all but the fewest weights that make up each row's share. No row has more than `most` above 0."""
    ids = largest(weights, most)
    ends = weights.gather(1, ids).cumsum(1, dtype=torch.float64)
    last = (ends < shares * ends[:, -1:]).sum(1, keepdim=True).clamp_(max=most - 1)
    return _keep_down_to(weights, weights, ids.gather(1, last))


def draw(weights: Tensor, points: Tensor) -> Tensor:
    """Return the token at each row's point of the cumulative distribution, in id order. `points` is [rows, 1]."""
    size = min(_RUN, weights.shape[1])
    runs = functional.pad(weights, (0, -weights.shape[1] % size)).unflatten(1, (-1, size))
    totals = runs.sum(2).double()
    run, past_end = _locate(totals, points)
    within = 1 + past_end / totals.gather(1, run)
    place, _ = _locate(runs.gather(1, run[:, :, None].expand(-1, 1, size))[:, 0].double(), within.clamp_(min=0))
    return torch.add(place, run, alpha=size)[:, 0]


def logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the logprobs of the tokens `ids`, [rows, any number], in float64."""
    shifted = logits - logits.amax(1, keepdim=True)
    chosen = shifted.gather(1, ids).double()
    return (chosen - shifted.exp_().sum(1, keepdim=True).double().log()).clamp_(min=LEAST_LOGPROB)


def _keep_down_to(weights: Tensor, values: Tensor, last_ids: Tensor) -> Tensor:
    """Zero the weights of the tokens that rank, by `values`, below each row's token of `last_ids`."""
    least, ids = values.gather(1, last_ids), torch.arange(values.shape[1], device=values.device)
    return weights.masked_fill((values < least) | ((values == least) & (ids > last_ids)), 0)


def _locate(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Find the weight, never one of 0, that covers each point, and the point's (negative) distance from its end."""
    ends = weights.cumsum(1).masked_fill_(weights == 0, 0)
    total = ends.amax(1, keepdim=True)
    target = points.clamp(max=1 - 2**-52) * total
    place = (ends > target).max(1, keepdim=True).indices
    return place, target - ends.gather(1, place)
