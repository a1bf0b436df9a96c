"""Bring a step's images into the residual stream."""

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import declare_tasks, spans
from llm_engine.backends.cpu.codegen.jit import Call
from llm_engine.backends.cpu.codegen.values import Value
from llm_engine.backends.cpu.host import Instructions
from llm_engine.backends.cpu.memory import zeros
from llm_engine.spec.batch import Batch
from llm_engine.spec.images import Vision


class ImageBatch:
    """Holds a batch's `BatchImages` in arrays that stay in place."""

    def __init__(self, isa: Instructions, vision: Vision, token_budget: int) -> None:
        self._isa, self.vision = isa, vision
        self._count, self._rows = zeros(np.int32, 1), zeros(np.int32, token_budget)
        self._embeddings = zeros(np.float32, 1 + vision.deep_layers, token_budget, vision.hidden_size)
        self.rotary_positions = zeros(np.int32, 3, token_budget)
        self.last_seen = zeros(np.int32, token_budget)

    def load(self, batch: Batch) -> None:
        tokens, images = len(batch.positions), batch.images
        self.rotary_positions[:, :tokens] = images.rotary_positions if images else batch.positions
        self.last_seen[:tokens] = images.last_seen if images else batch.positions
        self._count[0] = count = len(images.rows) if images else 0
        if images:
            self._rows[:count] = images.rows
            self._embeddings[:, :count] = images.embeddings.swapaxes(0, 1)

    def insert(self, plane: int, residual: np.ndarray) -> Call:
        """Bind `insert_embeddings`. The first plane replaces the tokens' own embeddings, and a later one is added."""
        arrays = {"rows": self._count, "row_indices": self._rows, "source": self._embeddings[plane]}
        size = self.vision.hidden_size
        return Call(insert_embeddings, self._isa, **arrays, residual=residual, size=size, adds=plane > 0)


def insert_embeddings(
    isa: Instructions,
    task: Value,
    rows: Array,
    row_indices: Array,
    source: Array,
    residual: Array,
    size: int,
    adds: bool,
) -> None:
    """Write row i of `source` to the row `row_indices[i]` of `residual`, or add it there."""
    declare_tasks(task, rows.load())
    out = residual[row_indices[task].load()]
    for start, width in spans(size, isa.lanes):
        embedding = source[task, start].load(width)
        out[start].store(out[start].load(width) + embedding if adds else embedding)
