"""What the runner and the KV transfers need of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Logits = NDArray[np.float32]
AllReduce = Callable[[Any], None]
"""Replaces a float32 array or tensor by its sum over the ranks of a worker, once all of them have called it."""


@dataclass(frozen=True)
class Batch:
    """One step's input: the new tokens of several sequences, one sequence after another."""

    token_ids: Ints  # [tokens], at most the token budget
    positions: Ints  # [tokens], consecutive within a sequence
    query_starts: Ints  # [sequences + 1]: where each sequence's tokens begin
    table_rows: Ints  # [sequences]: each sequence's row of `block_tables`
    # [max_num_seqs, groups, blocks of the longest sequence]; the same array at every step.
    # An entry outside a sequence's window or beyond its end may be stale, and must not be used.
    block_tables: Ints
    logit_rows: Ints  # [rows]: the tokens whose logits are wanted, ascending; none to all of them


class KVPool(Protocol):
    """The paged KV of one model. A token's slot is its block * block_size + its offset in the block.

    `read` and `write` run on other threads during a step, on slots that the step does not write. Their
    bytes are [layers of the group, 2 (K, V), heads, tokens, head_dim], in the layout's dtype.
    """

    def read(self, group: int, slots: Ints, heads: range, out: memoryview) -> bool:
        """Copy the slots into `out`, and say whether every value is finite."""

    def write(self, group: int, slots: Ints, heads: range, data: memoryview) -> None:
        """Fill the slots from `data`, which may be read-only. A token whose slot is -1 is skipped."""

    def copy_block(self, source: int, target: int) -> None: ...


class Model(Protocol):
    @property
    def kv(self) -> KVPool: ...

    @property
    def progress(self) -> int:
        """Changes at least once a layer, so that another thread can tell a slow step from a hung one."""

    def forward(self, batch: Batch) -> Logits:
        """Write the batch's KV and return [rows, vocab_size], which the caller may alter until the next step."""

    def close(self) -> None: ...
