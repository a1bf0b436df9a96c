"""A step's recurrent states, in arrays that stay in place, for the kernels of any recurrent layer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans, when
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Index, Value, constant
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import Buffers, zeros
from llm_engine.backends.cpu.rows import gather_rows
from llm_engine.backends.cpu.state_pages import LayerState, PagedState
from llm_engine.backends.cpu.threads import Program
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import Batch, Ints, States

# A sequence's span is its rows, how many of them its state keeps, and whether it has a state to start from.
FIRST_ROW, ROWS, KEPT, RESUMES = range(SPAN_WORDS := 4)


class StateTask:
    """In generated code, a task takes one head of one sequence through that sequence's rows."""

    def __init__(self, isa: Instructions, task: Value, heads_per_kv_head: int, arrays: Mapping[str, Array]) -> None:
        """Declare the kernel's tasks. `arrays` are those that `StateBatch.advance` has bound."""
        heads = arrays["pages"].shape[2] * heads_per_kv_head
        declare_tasks(task, arrays["sequences"].load() * heads)
        self._sequence, self.head = task // heads, task % heads
        self._lanes, self._spans = isa.lanes, arrays["all_spans"]
        blocks, first_page = arrays["blocks"][self._sequence], arrays["first_page"].load()
        self._state = LayerState(arrays["pages"], blocks, first_page, self.head // heads_per_kv_head)

    @contextmanager
    def rows(self, start: Index, held: Array) -> Iterator[Value]:
        """Loop over the rows, while `held` stands for the state of the head's KV head from the float `start` on."""
        span, count = self._spans[self._sequence], held.shape[0]
        first = span[FIRST_ROW].load()
        end = first + span[ROWS].load()
        self._last_kept = first + span[KEPT].load() - 1
        self._copy = partial(self._state.copy, start, count, held)
        with when(span[RESUMES].load() > 0):
            self._copy(reading=True)
        with when(span[RESUMES].load().equals(0)):
            for at, width in spans(count, self._lanes):
                held[at].store(constant(0.0, width))
        with loop(first, end) as row:
            yield row

    def save_after(self, row: Value) -> None:
        """Write the state back, if `row` is the last that it keeps."""
        with when(row.equals(self._last_kept)):
            self._copy(reading=False)


class StateBatch:
    """Each layer sets the projections of tentative tokens aside. Accepting them runs its recurrence again on those."""

    def __init__(self, isa: Instructions, config: EngineConfig, pool: PagedState, buffers: Buffers) -> None:
        self._isa, self._layout, self._pool, self._buffers = isa, config.layout, pool, buffers
        self._sequences, self._tentative_count = zeros(np.int32, 2, 1)
        self._spans = zeros(np.int32, config.max_num_seqs, SPAN_WORDS)
        self._blocks = zeros(np.int32, config.max_num_seqs, config.layout.state_blocks)
        self._tentative_rows = zeros(np.int32, config.token_budget)
        self._replays: dict[int, list[Call]] = {}  # by layer
        self._replay: Program | None = None

    def load(self, batch: Batch) -> None:
        count, starts = len(batch.table_rows), batch.query_starts
        blocks, tentative = batch.states or States.null(count, self._layout.state_blocks)
        self._sequences[0] = count
        self._blocks[:count] = blocks
        own = self._spans[:count]
        own[:, FIRST_ROW] = starts[:-1]
        own[:, ROWS] = np.diff(starts)
        own[:, KEPT] = own[:, ROWS] - tentative
        own[:, RESUMES] = batch.positions[starts[:-1]] > 0
        ends = zip(starts[1:].tolist(), tentative.tolist(), strict=True)
        rows = [row for end, tokens in ends for row in range(end - tokens, end)]
        self._tentative_count[0] = len(rows)
        self._tentative_rows[: len(rows)] = rows

    def load_accepted(self, counts: Ints) -> Program:
        """Replace the step by the first `counts` tentative tokens of each sequence, and return what takes them in."""
        own, chosen = self._spans[: len(counts)], np.flatnonzero(counts)
        tentative = own[:, ROWS] - own[:, KEPT]
        own[:, FIRST_ROW] = np.cumsum(tentative) - tentative
        own[:, RESUMES] |= own[:, KEPT] > 0
        own[:, ROWS] = own[:, KEPT] = counts
        self._sequences[0] = len(chosen)
        self._spans[: len(chosen)] = own[chosen]
        self._blocks[: len(chosen)] = self._blocks[chosen]
        self._replay = self._replay or Program([call for calls in self._replays.values() for call in calls])
        return self._replay

    def unbind(self) -> None:
        """Forget the kernels that `advance` has bound."""
        self._replays, self._replay = {}, None

    def advance(
        self, layer: int, projected: np.ndarray, size: int, recurrence: Callable[..., list[Call]]
    ) -> Iterator[Call]:
        """Yield the kernels that take every token through a layer's state.

        `recurrence(source, **state)` binds them to a source whose rows have `size` columns, as those of `projected`
        have, and to the arrays from which each makes its `StateTask`.
        """
        state = {
            "sequences": self._sequences,
            "all_spans": self._spans,
            "blocks": self._blocks,
            "pages": self._pool.pages,
            "first_page": np.array([self._layout.state_pages[layer].start], np.int32),
        }
        aside = self._buffers.get(f"tentative {layer}", np.float32, size)
        self._replays.setdefault(layer, recurrence(aside, **state))
        tentative = {"rows": self._tentative_count, "row_indices": self._tentative_rows}
        yield Call(gather_rows, self._isa, **tentative, source=projected, out=aside, size=size)
        yield from recurrence(projected, **state)
