"""This fake model runs a step that was launched ahead as late as a GPU could, so that a block freed too soon shows."""

from dataclasses import replace

import numpy as np

from llm_engine.backends.torch.attention.paging import new_slots
from llm_engine.sampling.sampler import sample
from llm_engine.spec.sampling import Token
from tests.support.fake_model import FakeModel


class OverlappingFakeModel(FakeModel):
    """`clashes` lists each transfer that touched a slot, or was given a block, which a launched step may write."""

    def __init__(self, config):
        super().__init__(config)
        self.overlap, self.clashes = _LateOverlap(self), []

    def step(self, batch, tasks):
        assert not self.overlap.launched, "a step was launched and never collected"
        return super().step(batch, tasks)

    def read(self, group, slots, heads, out):
        self.clashes += self.overlap.slots.intersection(slots.tolist())
        return super().read(group, slots, heads, out)

    def write(self, group, slots, heads, data):
        size = self.layout.block_size
        self.clashes += {slot // size for slot in self.overlap.slots}.intersection((slots // size).tolist())
        super().write(group, slots, heads, data)


class _LateOverlap:
    def __init__(self, model):
        self._model, self.launched, self.slots, self.launches = model, None, set(), 0

    def step(self, batch, tasks, following):
        assert (batch is None) == (self.launched is not None)
        results = sample(self._model.forward(batch or self.launched), tasks)
        self.launched, self.slots = None, set()
        if following:
            drawn = [results[place].id if isinstance(results[place], Token) else 0 for place in following.sources]
            tables, layout = following.batch.block_tables.copy(), self._model.layout
            self.launched = replace(following.batch, token_ids=np.array(drawn, np.int32), block_tables=tables)
            for group in range(len(layout.groups)):
                self.slots.update(new_slots(self.launched, group, layout.block_size).tolist())
            self.launches += 1
        return results
