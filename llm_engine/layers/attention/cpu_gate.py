"""In gated attention each query head is projected together with a gate, whose sigmoid multiplies the head's output."""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, loop, spans
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.functions import times_sigmoid
from llm_engine.backends.cpu.host import Instructions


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
    picks: Array | None,
    attended: Array,
    projected: Array,
    out: Array,
    heads: int,
    dim: int,
) -> None:
    """Gate each head of `attended`. With `picks`, its row i belongs to row `picks[i]` of `projected`."""
    declare_tasks(task, rows.load())
    gates = projected[task if picks is None else picks[task].load()]
    with loop(0, heads) as head:
        for at, width in spans(dim, isa.lanes):
            gate = gates[(2 * head + 1) * dim + at].load(width)
            out[task, head * dim + at].store(times_sigmoid(attended[task, head * dim + at].load(width), gate))
