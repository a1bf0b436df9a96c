"""Steps a model or an attention backend by hand, without the scheduler."""

from contextlib import closing

import numpy as np

from llm_engine.cache.layout import NULL_BLOCK
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch, States


class Tables:
    """Block tables for a few sequences, over blocks in a shuffled order."""

    def __init__(self, config, sequences, tokens):
        self.layout = config.layout
        shape = (sequences, len(self.layout.groups), self.layout.blocks_for(tokens))
        blocks = np.random.default_rng(0).permutation(config.num_blocks).astype(np.int32) + 1
        self.blocks = blocks[: np.prod(shape)].reshape(shape)
        self.states = blocks[np.prod(shape) :][: sequences * self.layout.state_blocks].reshape(sequences, -1)

    def batch(self, spans, token_ids=None):
        """A step that computes `spans`, a {sequence: range of positions}, and asks for every row of logits."""
        tables = np.full_like(self.blocks, NULL_BLOCK)
        for row, span in spans.items():
            for index, group in enumerate(self.layout.groups):
                first = group.first_needed_token(span.start) // self.layout.block_size
                held = slice(first, self.layout.blocks_for(span.stop))
                tables[row, index, held] = self.blocks[row, index, held]
        positions = [position for span in spans.values() for position in span]
        ids = [token_ids[row][position] if token_ids else 0 for row, span in spans.items() for position in span]
        return Batch(
            token_ids=np.array(ids, np.int32),
            positions=np.array(positions, np.int32),
            query_starts=np.cumsum([0, *map(len, spans.values())]).astype(np.int32),
            table_rows=np.array(list(spans), np.int32),
            block_tables=tables,
            logit_rows=np.arange(len(positions), dtype=np.int32),
            states=States(self.states[list(spans)], np.zeros(len(spans), np.int32)) if self.layout.state else None,
        )

    def slots(self, row, group, positions):
        positions, size = np.array(positions), self.layout.block_size
        return (self.blocks[row, group, positions // size] * size + positions % size).astype(np.int32)


def steps(lengths, chunk):
    """The spans that take sequences of these lengths forward together, `chunk` tokens at a time."""
    for start in range(0, max(lengths), chunk):
        yield {row: range(start, min(start + chunk, n)) for row, n in reversed(list(enumerate(lengths))) if n > start}


def model_logprobs(model, config, sequences, chunk):
    """For each sequence [len, vocab], computed in one batch with the others."""
    lengths, rows = [len(sequence) for sequence in sequences], [[] for _ in sequences]
    tables = Tables(config, len(sequences), max(lengths))
    for spans in steps(lengths, chunk):
        batch = tables.batch(spans, sequences)
        logits = model.forward(batch).astype(np.float64)
        logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        for row, part in zip(spans, np.split(logprobs, batch.query_starts[1:-1]), strict=True):
            rows[row].append(part)
    return [np.concatenate(parts) for parts in rows]


def config_logprobs(config, sequences, chunk, threads=1):
    """[tokens, vocab] for one sequence after another, from a model that is loaded for them."""
    with closing(load_model(config, CoreShare(threads))) as model:
        return np.concatenate(model_logprobs(model, config, sequences, chunk))


def logits_and_kv(config, token_ids):
    """The bytes of every position's logits, and the bytes of the KV as it is stored."""
    count = len(token_ids)
    layout, tables, heads = config.layout, Tables(config, 1, count), range(config.layout.kv_heads)
    with closing(load_model(config, CoreShare(1))) as model:
        # A long step and a step of one token take different paths through the kernels.
        spans = range(count - 1), range(count - 1, count)
        logits = np.concatenate([model.forward(tables.batch({0: span}, [token_ids])).copy() for span in spans])
        assert np.isfinite(logits).all()
        kv = b""
        for roi in layout.needed_rois(count):
            data = memoryview(bytearray(layout.roi_bytes(roi, len(heads))))
            assert model.kv.read(roi.group, tables.slots(0, roi.group, range(roi.start, roi.end)), heads, data)
            kv += data
    return logits.tobytes(), kv
