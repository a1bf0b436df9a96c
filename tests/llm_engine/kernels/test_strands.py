"""Attention over contexts that are long enough to be split, against NumPy in float64."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.attention.segment import segment_size
from llm_engine.backends.cpu.attention.strands import SPLIT_ROWS, STRANDS
from llm_engine.backends.cpu.step import InputBatch
from llm_engine.backends.cpu.threads import Program, ThreadTeam
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch
from tests.support.tiles import with_low_tiles

pytestmark = pytest.mark.slow
HEADS, KV_HEADS, DIM, BUDGET, SCALE = 6, 2, 24, 128, 0.3
RUNNABLE = [isa for isa in host.VARIANTS if host.host_features() >= set(isa.features)]
EXACT = next(isa for isa in RUNNABLE if not isa.dot)
# Each is (instructions, int8, window, soft cap, whether the heads have sinks).
CASES = [(EXACT, False, None, None, False), (EXACT, False, 700, 2.0, True), (EXACT, True, None, None, False)]
CASES += [(isa, int8, None, None, False) for isa in RUNNABLE if isa.dot for int8 in (False, True)]


class Rig:
    """One layer and one sequence, whose KV is in the pool and goes twice round some of the strands."""

    def __init__(self, isa, int8=False, window=None, cap=None, sinks=False):
        self.isa, self.window, self.cap = with_low_tiles(isa), window, cap
        self.length = (STRANDS + 2) * segment_size(isa) + 5
        layout = KVLayout((KV(KV_HEADS, DIM, window),), isa.operand_dtype, 16, int8)
        blocks, random = layout.blocks_for(self.length), np.random.default_rng(0)
        sizes = {"token_budget": BUDGET, "num_blocks": blocks, "max_num_seqs": 1, "max_model_len": self.length}
        self.step = step = InputBatch(self.isa, SimpleNamespace(layout=layout, vision=None, **sizes), HEADS)
        self.table = random.permutation(blocks).astype(np.int32).reshape(1, 1, blocks) + 1
        self.tokens = random.normal(size=(self.length, HEADS + 2 * KV_HEADS, DIM)).astype(np.float32)
        self.sinks = random.normal(5, size=HEADS).astype(np.float32) if sinks else None
        self.qkv = np.zeros((BUDGET, self.tokens[0].size), np.float32)
        self.out = np.zeros((BUDGET, HEADS * DIM), np.float32)
        self.store = [step.plan, step.store(0, qkv=self.qkv)]
        self.attend = step.attend(0, step.every, out=self.out, scale=SCALE, cap=cap, sinks=self.sinks)
        for start in range(0, self.length, BUDGET):
            self.run(range(start, min(self.length, start + BUDGET)), self.store)

    def run(self, span, calls=None, threads=1):
        positions, bounds = np.array(span, np.int32), np.array([0, len(span)], np.int32)
        self.step.load(Batch(positions, positions, bounds, bounds[:1], self.table, bounds[:0]))
        self.qkv[: len(span)] = self.tokens[positions].reshape(len(span), -1)
        with closing(ThreadTeam(self.isa, CoreShare(threads))) as team:
            team.run(Program(calls or self.store + self.attend))
        return self.out[: len(span)].copy()

    def expected(self, position):
        seen = self.tokens[max(0, position + 1 - (self.window or self.length)) : position + 1].astype(np.float64)
        keys, values = (each.repeat(HEADS // KV_HEADS, 1) for each in np.split(seen[:, HEADS:], 2, axis=1))
        scores = np.einsum("hd,thd->ht", seen[-1, :HEADS], keys) * SCALE
        weights = np.exp(self.cap * np.tanh(scores / self.cap) if self.cap else scores)
        totals = weights.sum(1) + (0 if self.sinks is None else np.exp(self.sinks))
        return (np.einsum("ht,thd->hd", weights, values) / totals[:, None]).ravel()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, (case[0].name, *case[1:]))))
def test_a_token_is_right_and_has_the_same_bits_whether_or_not_its_strands_are_tasks(case):
    rig, (isa, int8, *_) = Rig(*case), case
    size, tolerance = segment_size(isa), 0.02 if int8 else 0.01 if isa.dot else 1e-5
    for end in (size + 5, 3 * size + 9, STRANDS * size + 20, rig.length):
        span = range(end - SPLIT_ROWS - 8, end)
        whole = rig.run(span)
        exact = np.array([rig.expected(position) for position in span[::13]])
        assert np.linalg.norm(whole[::13] - exact) < tolerance * np.linalg.norm(exact)
        assert np.array_equal(rig.run(span[-SPLIT_ROWS:], threads=2), whole[-SPLIT_ROWS:])
        for row in (0, 19, 20, 30, 31, 34, 35, 39):
            assert np.array_equal(rig.run(span[row : row + 1], threads=3)[0], whole[row])


def test_a_lone_stream_has_a_task_for_each_kv_head_and_each_strand_with_keys():
    rig, size = Rig(EXACT), segment_size(EXACT)
    for position, strands in ((size - 1, 1), (size, 2), (rig.length - 1, STRANDS)):
        rig.run(range(position, position + 1))
        assert rig.attend[0](-1) == KV_HEADS * strands
