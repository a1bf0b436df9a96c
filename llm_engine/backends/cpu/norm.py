"""Add each sublayer's output to the residual stream, and apply the next sublayer's RMS norm."""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import spans
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.functions import inverse_rms
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.rows import task_rows, token_of


def add_norm(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array | None,
    residual: Array,
    weight: Array | None,
    out: Array,
    size: int,
    eps: float,
    delta: Array | None = None,
    delta_weight: Array | None = None,
    delta_scale: float = 1.0,
    factor: Array | None = None,
) -> None:
    """Add `delta` to the residual, normed first if it has a weight, and then write the sum's norm to `out`.

    `factor` multiplies the sum, and without a `weight`, `out` gets the sum itself. Row i of `delta` and `out`
    belongs to row `row_indices[i]` of the residual.
    """
    with task_rows(task, rows) as row:
        stream = residual[token_of(row, row_indices)]
        if delta is not None:
            if delta_weight is not None:
                normalise(isa, delta[row], delta_weight, delta[row], size, eps)
            for start, width in spans(size, isa.lanes):
                total = stream[start].load(width) + delta[row, start].load(width) * delta_scale
                stream[start].store(total if factor is None else total * factor.load())
        if weight is not None:
            normalise(isa, stream, weight, out[row], size, eps)
        else:
            for start, width in spans(size, isa.lanes):
                out[row, start].store(stream[start].load(width))


def normalise(isa: Instructions, row: Array, weight: Array, out: Array, size: int, eps: float) -> None:
    """Write the RMS norm of `row`, times `weight`, to `out`, which may be `row` itself."""
    factor = inverse_rms(row, size, eps)
    for start, width in spans(size, isa.lanes):
        out[start].store(row[start].load(width) * factor * weight[start].load(width))
