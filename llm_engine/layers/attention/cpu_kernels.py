"""The kernels that only some families' attention needs, before the rotation or after the softmax."""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import F32, F64, Value, intrinsic
from llm_engine.backends.cpu.functions import inverse_rms, sum_of_squares, times_sigmoid
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import token_of


def find_squares(
    _isa: Instructions, task: Value, rows: Array, qkv: Array, queries: int, keys: int, squares: Array
) -> None:
    """Write the mean square of a token's `queries` channels, and that of its `keys` channels, to `squares`."""
    declare_tasks(task, rows.load())
    for place, (first, size) in enumerate(((0, queries), (queries, keys))):
        squares[task, place].store(sum_of_squares(qkv[task, first], size) / float(size))


def norm_across_heads(
    isa: Instructions,
    task: Value,
    rows: Array,
    qkv: Array,
    queries: int,
    keys: int,
    squares: Array,
    query_weight: Array,
    key_weight: Array,
    ranks: int,
    eps: float,
) -> None:
    """Apply one RMS norm to all the query heads, and one to all the key heads. `squares` is a sum over the ranks."""
    declare_tasks(task, rows.load())
    for place, (first, size, weight) in enumerate(((0, queries, query_weight), (queries, keys, key_weight))):
        row = qkv[task, first]
        factor = 1.0 / intrinsic("sqrt", squares[task, place].load() / float(ranks) + eps)
        for start, width in spans(size, isa.lanes):
            row[start].store(row[start].load(width) * factor * weight[start].load(width))


def scale_queries(
    isa: Instructions, task: Value, rows: Array, positions: Array, qkv: Array, queries: int, beta: float, period: int
) -> None:
    """Multiply a token's queries by the factor that `QueryScaling` gives for its position."""
    declare_tasks(task, rows.load())
    periods = (positions[task].load() // period + 1).convert("sitofp", F64)
    row, factor = qkv[task], intrinsic("log", periods).convert("fptrunc", F32) * beta + 1.0
    for start, width in spans(queries, isa.lanes):
        row[start].store(row[start].load(width) * factor)


def norm_values(
    isa: Instructions, task: Value, rows: Array, source: Array, out: Array, heads: int, dim: int, eps: float
) -> None:
    """Write the RMS norm of each head of `source`, which has no weight, to `out`. The two may be the same."""
    declare_tasks(task, rows.load())
    with loop(0, heads * dim, dim) as first:
        factor = inverse_rms(source[task, first], dim, eps)
        for start, width in spans(dim, isa.lanes):
            out[task, first + start].store(source[task, first + start].load(width) * factor)


def drop_gates(
    isa: Instructions, task: Value, rows: Array, projected: Array, qkv: Array, heads: int, dim: int, size: int
) -> None:
    """Copy the queries, keys and values, `size` numbers in all, from a row in which a gate follows each query."""
    declare_tasks(task, rows.load())
    with loop(0, heads) as head:
        for at, width in spans(dim, isa.lanes):
            qkv[task, head * dim + at].store(projected[task, 2 * head * dim + at].load(width))
    for at, width in spans(size - heads * dim, isa.lanes):
        qkv[task, heads * dim + at].store(projected[task, 2 * heads * dim + at].load(width))


def gate_heads(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    attended: Array,
    projected: Array,
    out: Array,
    heads: int,
    dim: int,
) -> None:
    """Gate each head of `attended`. Its row i belongs to row `row_indices[i]` of `projected`."""
    declare_tasks(task, rows.load())
    gates = projected[token_of(task, row_indices)]
    with loop(0, heads) as head:
        for at, width in spans(dim, isa.lanes):
            gate = gates[(2 * head + 1) * dim + at].load(width)
            out[task, head * dim + at].store(times_sigmoid(attended[task, head * dim + at].load(width), gate))
