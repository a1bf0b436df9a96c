"""This kernel gates the input that each layer of a Gemma 4 has for itself."""

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, spans
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.functions import activate, inverse_rms
from llm_engine.backends.cpu.host import Instructions


def gate_layer_input(
    isa: Instructions,
    task: Value,
    rows: Array,
    picks: Array | None,
    gates: Array,
    embedded: Array,
    projected: Array,
    norm: Array,
    out: Array,
    activation: str,
    eps: float,
) -> None:
    """Write `activation(gates)` times the input of `LayerInputs`. Row i of `gates` and `out` is token `picks[i]`."""
    declare_tasks(task, rows.load())
    token, size = task if picks is None else picks[task].load(), embedded.shape[1]
    factor = inverse_rms(projected[token], size, eps)
    for start, width in spans(size, isa.lanes):
        normed = projected[token, start].load(width) * factor * norm[start].load(width)
        mixed = (normed + embedded[token, start].load(width)) * 0.5**0.5
        out[task, start].store(activate(activation, gates[task, start].load(width)) * mixed)
