"""A step's inputs reach the device in one copy, into a buffer whose address never changes, as a CUDA graph needs."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.cuda.kernels.attention import Work
from llm_engine.backends.torch.attention.base import FedBatch
from llm_engine.backends.torch.attention.paging import new_slots
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import Batch, Ints


class StepInputs(NamedTuple):
    """These int32 views of the buffer hold one step, until the next is loaded."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rotary_positions: Tensor  # [tokens]; after an image they may lag behind the positions
    logit_rows: Tensor  # [rows]
    slots: list[Tensor]  # for each layer group: [tokens]
    work: Work


class StepBuffer:
    """Each input has a fixed place. The block tables come last, so that only their used part is copied."""

    def __init__(self, config: EngineConfig, span_tokens: int) -> None:
        self._layout, self._span_tokens = config.layout, span_tokens
        groups = len(config.layout.groups)
        tokens = -(-config.token_budget // 4) * 4  # Triton compiles again for a tensor that is not 16-byte aligned.
        self._starts = [0, *accumulate([4, 4 * tokens, *[tokens] * (4 + groups)])]
        table_size = config.max_num_seqs * groups * config.layout.blocks_for(config.max_model_len)
        self._sizes = 0, 0, 0, 0  # of the last step: tokens, rows of logits, decode spans and all spans
        self._buffer = torch.zeros(self._starts[-1] + table_size, dtype=torch.int32, device=config.device)

    def load(self, batch: Batch, padding: int = 0) -> None:
        """Queue the copy of a batch, and of `padding` more sequences of one token, whose KV is in the null block."""
        layout, groups = self._layout, len(self._layout.groups)
        tokens, sequences = len(batch.token_ids), len(batch.table_rows)
        blocks = layout.blocks_for(int(batch.positions.max()) + 1)
        size = self._starts[-1] + (sequences + padding) * groups * blocks
        # Torch hands this pinned memory out again only once the copy is done.
        staged = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        host = staged.numpy()
        host.fill(0)  # A padding token is token 0 at position 0, and the null block is block 0.
        width, spans, token_ids, positions, rotary, logit_rows, *slots, tables = self._fields(host)
        width[0], token_ids[:tokens], positions[:tokens] = blocks, batch.token_ids, batch.positions
        rotary[:tokens] = batch.images.rotary_positions[0] if batch.images else batch.positions
        logit_rows[: len(batch.logit_rows)] = batch.logit_rows
        for group, own in enumerate(slots):
            own[:tokens] = new_slots(batch, group, layout.block_size)
        tables.reshape(-1, groups, blocks)[:sequences] = batch.block_tables[batch.table_rows, :, :blocks]
        decodes, total = self._fill_spans(spans, batch, padding)
        self._sizes = tokens + padding, len(batch.logit_rows), decodes, total
        self._buffer[:size].copy_(staged, non_blocking=True)
        if isinstance(batch, FedBatch):
            self._buffer[self._starts[2] : self._starts[2] + tokens] = batch.drawn_ids

    def inputs(self) -> StepInputs:
        """Return the views of the step that was loaded last."""
        tokens, rows, decodes, total = self._sizes
        width, spans, token_ids, positions, rotary, logit_rows, *slots, tables = self._fields(self._buffer)
        work = Work(spans[:decodes], spans[decodes:total], tables, width)
        own_slots = [each[:tokens] for each in slots]
        return StepInputs(token_ids[:tokens], positions[:tokens], rotary[:tokens], logit_rows[:rows], own_slots, work)

    def _fields(self, buffer: Tensor | Ints) -> list[Tensor | Ints]:
        width, spans, *others = (buffer[start:end] for start, end in pairwise([*self._starts, len(buffer)]))
        return [width, spans.reshape(-1, 4), *others]

    def _fill_spans(self, spans: Ints, batch: Batch, padding: int) -> tuple[int, int]:
        """Write the decode spans and then the prefill spans, and return where each kind ends."""
        starts = np.concatenate([batch.query_starts, len(batch.token_ids) + 1 + np.arange(padding)])
        positions = np.concatenate([batch.positions, np.zeros(padding, np.int32)])
        lengths = np.diff(starts)
        groups, single = len(self._layout.groups), np.flatnonzero(lengths == 1)
        spans[: len(single)].T[:] = starts[single], lengths[single], positions[starts[single]], single * groups
        prefills = [
            (first, min(self._span_tokens, starts[sequence + 1] - first), positions[first], sequence * groups)
            for sequence in np.flatnonzero(lengths > 1)
            for first in range(starts[sequence], starts[sequence + 1], self._span_tokens)
        ]
        if prefills:  # Late positions take longest, so they start first.
            spans[len(single) :][: len(prefills)] = sorted(prefills, key=lambda span: -span[2])
        return len(single), len(single) + len(prefills)
