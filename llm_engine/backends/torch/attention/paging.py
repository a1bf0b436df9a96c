"""Work out where a step's tokens, and the keys that they see, lie in the KV pool."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.cache.layout import KVLayout
from llm_engine.spec.batch import Batch, Ints


class Context(NamedTuple):
    """A context is what the new tokens of one sequence can see in one layer group."""

    queries: slice  # the new tokens' rows in the batch
    start: int  # the first position that any of them sees
    end: int  # one past the last
    blocks: Ints  # the blocks that hold those positions


def new_slots(batch: Batch, group: int, block_size: int) -> NDArray[np.int64]:
    """Return the slot to which each of the step's tokens is written, [tokens]."""
    rows = np.repeat(batch.table_rows, np.diff(batch.query_starts))
    blocks = batch.block_tables[rows, group, batch.positions // block_size]
    return blocks.astype(np.int64) * block_size + batch.positions % block_size


def contexts(batch: Batch, group: int, layout: KVLayout) -> list[Context]:
    """Return the context of each of the batch's sequences in one layer group."""
    kv, found = layout.groups[group].kv, []
    for row, first, stop in zip(batch.table_rows, batch.query_starts[:-1], batch.query_starts[1:], strict=True):
        start = kv.first_needed_token(int(batch.positions[first]))
        end = int(batch.positions[stop - 1]) + 1
        blocks = batch.block_tables[row, group, start // layout.block_size : layout.blocks_for(end)]
        found.append(Context(slice(int(first), int(stop)), start, end, blocks))
    return found
