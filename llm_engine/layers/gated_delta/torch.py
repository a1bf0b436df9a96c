"""This is the gated delta rule in plain torch. It takes a block of tokens at a time, so cuts change its rounding."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.torch.state import TorchState
from llm_engine.layers.gated_delta.spec import UNIT_EPS, GatedDelta, Stride
from llm_engine.spec.batch import Batch, Ints, States

_BLOCK_TOKENS = 64


class _Spans(NamedTuple):
    """These sequences have equally many rows, of which their states keep equally many, so they run together."""

    rows: Tensor  # [sequences, tokens]
    kept: int
    blocks: Tensor  # [sequences, state blocks]
    resumes: Tensor  # [sequences]: whether there is a state to start from


class TorchRecurrence:
    """This class takes a step's tokens through the recurrent states, and holds tentative ones until `accept`."""

    def __init__(self, pool: TorchState, parameters: Mapping[str, Tensor], state_blocks: int) -> None:
        self._pool, self._parameters, self._state_blocks = pool, parameters, state_blocks
        self._held: list[tuple[GatedDelta, Tensor]] = []  # each layer's projections of the tentative tokens

    def begin(self, batch: Batch, device: torch.device) -> None:
        starts, lengths = batch.query_starts[:-1], np.diff(batch.query_starts)
        self._device, self._states = device, batch.states or States.null(len(starts), self._state_blocks)
        kept, resumes = lengths - self._states.tentative, batch.positions[starts] > 0
        self._spans = self._group(starts, lengths, kept, resumes)
        self._resumes_after, self._held = resumes | (kept > 0), []
        is_tentative = np.arange(len(batch.positions)) >= np.repeat(starts + kept, lengths)
        self._tentative_rows = torch.from_numpy(np.flatnonzero(is_tentative)).to(device)

    def mix(self, layer: GatedDelta, projected: Tensor) -> tuple[Tensor, Tensor]:
        """Return what each token reads from the state, and its gate, each [tokens, value heads, value_dim]."""
        self._held.append((layer, projected[self._tentative_rows]))
        read = projected.new_empty(len(projected), layer.value_heads, layer.shape.value_dim)
        for spans in self._spans:
            read[spans.rows] = self._run(layer, spans, projected[spans.rows])
        gate = _share(layer, projected, layer.columns.gate, layer.shape.values_per_key * layer.shape.value_dim)
        return read, gate.reshape(read.shape)

    def accept(self, counts: Ints) -> None:
        tentative = self._states.tentative
        for spans in self._group(np.cumsum(tentative) - tentative, counts, counts, self._resumes_after):
            for layer, projected in self._held:
                self._run(layer, spans, projected[spans.rows])

    def _group(self, starts: np.ndarray, lengths: np.ndarray, kept: np.ndarray, resumes: np.ndarray) -> list[_Spans]:
        alike = defaultdict(list)
        for sequence in np.flatnonzero(lengths):
            alike[int(lengths[sequence]), int(kept[sequence])].append(sequence)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(self._device)

        blocks = self._states.blocks
        return [
            _Spans(tensor(starts[own, None] + np.arange(length)), count, tensor(blocks[own]), tensor(resumes[own]) > 0)
            for (length, count), own in alike.items()
        ]

    def _run(self, layer: GatedDelta, spans: _Spans, projected: Tensor) -> Tensor:
        """Take `projected`, [sequences, tokens, columns], through the states, and save those after the kept tokens."""
        shape, (count, tokens, _) = layer.shape, projected.shape
        states = torch.where(spans.resumes[:, None, None], self._pool.load(spans.blocks, layer.layer), 0.0)
        past = states[..., : shape.conv_floats].reshape(count, layer.key_heads, -1, shape.channels)
        strips = states[..., shape.conv_floats :].reshape(count, layer.value_heads, -1, shape.key_dim, shape.strip_size)
        matrices = strips.transpose(2, 3).flatten(3)

        sizes = shape.key_dim, shape.key_dim, shape.channels - 2 * shape.key_dim
        new = [_share(layer, projected, stride, size) for stride, size in zip(layer.columns, sizes, strict=False)]
        inputs = torch.cat([past, torch.cat(new, -1).transpose(1, 2)], 2)  # [sequences, key heads, tokens, channels]
        terms = self._terms(layer, projected, inputs)
        cuts, read = sorted({*range(0, tokens, _BLOCK_TOKENS), spans.kept, tokens}), []
        for start, end in pairwise(cuts):
            block, matrices = _delta_rule(matrices, *(each[:, :, start:end] for each in terms))
            read.append(block)
            if end == spans.kept:
                strips = matrices.unflatten(3, (-1, shape.strip_size)).transpose(2, 3)
                parts = inputs[:, :, end : end + shape.conv_size - 1], strips
                saved = torch.cat([each.reshape(*states.shape[:2], -1) for each in parts], -1)
                self._pool.store(spans.blocks, layer.layer, saved)
        return torch.cat(read, 2).transpose(1, 2)

    def _terms(self, layer: GatedDelta, projected: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the queries, keys, values, logs of the decay and betas, each [sequences, value heads, tokens, ...]."""
        shape, members = layer.shape, layer.shape.values_per_key
        taps = self._parameters[layer.conv.name].view(-1, shape.conv_size)[layer.conv_order()]
        mixed = functional.silu((inputs.unfold(2, shape.conv_size, 1) * taps[:, None]).sum(-1))
        query, key, value = mixed.tensor_split([shape.key_dim, 2 * shape.key_dim], -1)
        query, key = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt() for x in (query, key))
        value = value.unflatten(-1, (members, -1)).transpose(2, 3).flatten(1, 2)
        beta, step = (
            _share(layer, projected, at, members).flatten(2) for at in (layer.columns.beta, layer.columns.decay)
        )
        rate, bias = self._parameters[layer.log_rate.name].exp(), self._parameters[layer.decay_bias.name]
        query, key = (x.repeat_interleave(members, 1) for x in (query * shape.key_dim**-0.5, key))
        return query, key, value, (-rate * functional.softplus(step + bias)).mT, beta.sigmoid().mT


def _share(layer: GatedDelta, projected: Tensor, stride: Stride, size: int) -> Tensor:
    """Return each key head's `size` columns of one of the projection's results, [..., key heads, size]."""
    return projected[..., stride.start :].unfold(-1, size, stride.step)[..., : layer.key_heads, :]


def _delta_rule(
    matrices: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what a block of tokens reads, and the matrices after it.

    Each token's change depends linearly on those before it, so one triangular solve gives them all.
    """
    total = log_decay.cumsum(-1)[..., None]
    since_start, between = total.exp(), (total - total.mT).tril().exp().tril()  # [i, j]: the decay from j to i
    errors = beta[..., None] * (value - since_start * (key @ matrices))
    overlaps = beta[..., None] * (key @ key.mT) * between
    changes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    read = since_start * (query @ matrices) + (query @ key.mT * between) @ changes
    return read, since_start[..., -1:, :] * matrices + (key * between[..., -1:, :].mT).mT @ changes
