"""Keep a step's batch in arrays that stay in place, and bind the attention kernels to them."""

from dataclasses import dataclass, replace

import numpy as np

from llm_engine.backends.cpu.attention.attend import (
    FIRST_ROW,
    ITEM_WORDS,
    OUT_ROW,
    TOKENS,
    attend,
    item_tokens,
    merge_strands,
)
from llm_engine.backends.cpu.attention.rotary import rotate_and_store, rotate_queries
from llm_engine.backends.cpu.attention.softmax import SUMS
from llm_engine.backends.cpu.attention.strands import SPLIT_ROWS, STRANDS
from llm_engine.backends.cpu.codegen.arrays import NUMPY_TYPES, Array
from llm_engine.backends.cpu.codegen.flow import Variable, declare_tasks, loop
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Index, Value, minimum
from llm_engine.backends.cpu.host import Instructions, memory_streams
from llm_engine.backends.cpu.images import ImageBatch
from llm_engine.backends.cpu.memory import round_up, zeros
from llm_engine.backends.cpu.pages import BLOCK, PagedKV
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import Batch


@dataclass(frozen=True)
class Rows:
    """The tokens that a kernel works on. Counts are arrays of one, since they change from step to step."""

    count: np.ndarray
    indices: np.ndarray | None  # which of the step's tokens they are; None for all
    item_count: np.ndarray
    items: np.ndarray  # attention's work list for them


class InputBatch:
    """Holds the KV pool and the batch. `every` is all its tokens, and `wanted` those that need logits."""

    def __init__(self, isa: Instructions, config: EngineConfig, heads: int) -> None:
        if config.layout.int8 and config.layout.page.planes == 1:
            isa = replace(isa, dot=False)  # A latent is scaled as it is widened, which bfloat16 would round.
        self.isa, self._layout = isa, config.layout
        layout, budget = config.layout, config.token_budget
        self.kv = PagedKV(isa, layout, config.num_blocks)
        self.images = ImageBatch(isa, config.vision, budget) if config.vision else None
        self._counts = counts = zeros(np.int32, 4)
        self.longest = zeros(np.int32, 1)  # the most keys that a token of the step can see
        self.token_ids, self.positions, self._sequences, self._logit_rows = zeros(np.int32, 4, budget)
        self._starts = zeros(np.int32, config.max_num_seqs + 1)
        self._tables = zeros(np.int32, config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        items, wanted_items = zeros(np.int32, 2, budget, ITEM_WORDS)
        self.every = Rows(counts[0:], None, counts[3:], items)
        self.wanted = Rows(counts[1:], self._logit_rows, counts[1:], wanted_items)
        self._queries = {  # by the size of a head
            own.head_dim: zeros(
                NUMPY_TYPES[isa.operand_dtype],
                own.kv_heads,
                budget,
                heads // own.kv_heads,
                round_up(own.head_dim, isa.lanes),
            )
            for own in set(layout.kv.values())
        }
        self._partials = {
            dim: zeros(np.float32, len(own), STRANDS, SPLIT_ROWS * own.shape[2], SUMS + own.shape[3])
            for dim, own in self._queries.items()
        }
        self.plan = Call(
            plan,
            isa,
            counts=counts,
            starts=self._starts,
            logit_rows=self._logit_rows,
            sequences=self._sequences,
            items=items,
            wanted_items=wanted_items,
            max_rows=min(item_tokens(each.shape[2]) for each in self._queries.values()),
        )

    def load(self, batch: Batch) -> None:
        """Copy the batch in. `plan` must run before any other kernel."""
        tokens = len(batch.token_ids)
        wanted = len(batch.logit_rows)
        sequences = len(batch.table_rows)
        self._counts[:3] = tokens, wanted, sequences
        self.token_ids[:tokens] = batch.token_ids
        self.positions[:tokens] = batch.positions
        self._logit_rows[:wanted] = batch.logit_rows
        self._starts[: sequences + 1] = batch.query_starts
        self.longest[0] = longest = max(batch.positions.tolist(), default=0) + 1
        blocks = -(-longest // BLOCK)
        self._tables[:sequences, :, :blocks] = batch.block_tables[batch.table_rows, :, :blocks]
        if self.images:
            self.images.load(batch)

    def store(self, layer: int, **arguments: object) -> Call:
        """Bind `rotate_and_store`, which takes every token's queries, keys and values for one layer."""
        return Call(rotate_and_store, self.isa, rows=self.every.count, **arguments, **self._shared(layer))

    def take_queries(self, layer: int, rows: Rows, **arguments: object) -> Call:
        """Bind `rotate_queries`, which takes the queries of `rows`, to attend to the KV that `layer` stored."""
        dim = self._layout.kv[layer].head_dim
        arguments |= {"queries": self._queries[dim], "kv_heads": len(self._queries[dim]), "int8": self._layout.int8}
        return Call(rotate_queries, self.isa, rows=rows.count, row_indices=rows.indices, dim=dim, **arguments)

    def attend(self, layer: int, rows: Rows, **arguments: object) -> list[Call]:
        """Bind the kernels that write one layer's attention output for `rows`."""
        kv = self._layout.kv[layer]
        arguments |= {"rows": rows.count, "longest": self.longest, "partials": self._partials[kv.head_dim]}
        work = {"item_count": rows.item_count, "items": rows.items, **self._shared(layer)}
        if self.images and self.images.vision.is_bidirectional(kv.window):
            work["last_seen"] = self.images.last_seen
        return [
            Call(attend, self.isa, **work, window=kv.window, streams=memory_streams(), **arguments),
            Call(merge_strands, self.isa, kv_heads=kv.kv_heads, dim=kv.head_dim, **arguments),
        ]

    def paging(self, layer: int) -> dict[str, np.ndarray]:
        """Return the arguments by which a kernel finds each token's page of a layer's KV."""
        group, place = self._layout.layer_places[layer]
        return {
            "positions": self.positions,
            "sequences": self._sequences,
            "tables": self._tables[:, group],
            "pages": self.kv.group_pages[group][:, place],
        }

    def queries(self, layer: int) -> np.ndarray:
        """Return the array for a layer's queries, [KV heads, tokens, query heads of a KV head, dim]."""
        return self._queries[self._layout.kv[layer].head_dim]

    def _shared(self, layer: int) -> dict[str, object]:
        """Return the arguments that a layer's two kernels have in common."""
        return {**self.paging(layer), "queries": self.queries(layer), "dim": self._layout.kv[layer].head_dim}


def plan(
    _isa: Instructions,
    task: Value,
    counts: Array,
    starts: Array,
    logit_rows: Array,
    sequences: Array,
    items: Array,
    wanted_items: Array,
    max_rows: int,
) -> None:
    """Find each token's sequence, and make attention's two work lists."""

    def add(item: Array, first_row: Value, tokens: Index, out_row: Value) -> None:
        for word, value in ((FIRST_ROW, first_row), (TOKENS, tokens), (OUT_ROW, out_row)):
            item[word].store(value)

    declare_tasks(task, 1)
    listed = Variable(0)
    with loop(0, counts[2].load()) as sequence:
        start, end = starts[sequence].load(), starts[sequence + 1].load()
        with loop(start, end) as row:
            sequences[row].store(sequence)
        with loop(start, end, max_rows) as row:
            add(items[listed.get()], row, minimum(max_rows, end - row), row)
            listed.set(listed.get() + 1)
    counts[3].store(listed.get())
    with loop(0, counts[1].load()) as index:
        add(wanted_items[index], logit_rows[index].load(), 1, index)
