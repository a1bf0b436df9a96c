"""Split attention along the context, so that a lone stream has tasks for every thread.

The segments of a context are dealt out in turn to `STRANDS` strands, each with an online softmax of its own, and their
results are merged in order. In a small step each strand is a task, and in a large one a task takes them all. Merging
with an empty result is exact, so the bits are the same either way.
"""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.values import Value, ceil_div, minimum, select

STRANDS = 8
SPLIT_ROWS = 32
"""A step with more tokens has tasks enough."""


def count_splits(rows: Array, longest: Array, split_rows: int, segment: int) -> Value:
    """Return among how many tasks the strands of a query are divided. `longest` is the step's longest context."""
    return select(rows.load() > split_rows, 1, minimum(STRANDS, ceil_div(longest.load(), segment)))


def strand_start(strand: Value, begin: Value, segment: int) -> Value:
    """Return the position of the strand's first segment that has keys from `begin` on."""
    first = begin // segment
    return (first + (strand + STRANDS - first % STRANDS) % STRANDS) * segment
