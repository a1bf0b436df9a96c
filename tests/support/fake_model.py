"""A model whose answer depends on every KV value that a token should see, and on nothing else.

Each slot holds a hash of its token's whole prefix. So a block that is stale, shared by two writers
or read after its release changes the tokens, and `expected` gives them without any paging. Recurrent state is such
a hash too, which a token that is left out or taken in twice changes.
"""

from functools import reduce
from itertools import accumulate

import numpy as np

from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV, State, StateTensor
from llm_engine.config import EngineConfig
from llm_engine.sampling.sampler import SamplerState, SampleTask
from llm_engine.sampling.sampler import sample as sample_on_host
from llm_engine.spec.images import Vision
from llm_engine.spec.sampling import TokenMask

VOCAB_SIZE = 32
IMAGE_TOKEN = 9
MODULUS = 2**31 - 1
_FIRST_STATE = 99
_LOGITS = np.random.default_rng(0).normal(size=(4099, VOCAB_SIZE)).astype(np.float32)


def fake_config(
    windows=(None,), num_blocks=64, token_budget=64, max_num_seqs=8, block_size=16, prefix_cache=True, snapshot_tokens=0
):
    """With `snapshot_tokens`, the model has three recurrent layers too, and that is the grid of their snapshots."""
    caches = [KV(kv_heads=2, head_dim=1, window=window) for window in windows]
    if snapshot_tokens:
        caches += [State(2, (StateTensor("hash", (10,)),), max(snapshot_tokens, block_size))] * 3
    layout = KVLayout(tuple(caches), "float32", block_size)
    return EngineConfig(
        model="fake",
        folder="",
        weights_id="fake",
        weight_dtype="float32",
        decoder=None,
        layout=layout,
        vocab_size=VOCAB_SIZE,
        eos_token_ids=(),
        device="cpu",
        backend="reference",
        arithmetic="fake",
        fingerprint="fake",
        max_model_len=layout.max_tokens(num_blocks, token_budget, 700),
        token_budget=token_budget,
        max_num_seqs=max_num_seqs,
        num_blocks=num_blocks,
        prefix_cache=prefix_cache,
    )


def fake_vision(max_tokens, **fields):
    return Vision("fake", "<image>", IMAGE_TOKEN, 0, max_tokens, 1, "float32", "fake", 0, 0, **fields)


def fake_embeddings(image):
    return np.arange(image.tokens, dtype=np.float32) + 100 * sum(image.digest)


def _inputs(batch):
    """Return a number for each token, of its id or its embedding, and of how its rotary positions differ."""
    inputs = batch.token_ids.astype(np.int64)
    if images := batch.images:
        inputs[images.rows] = images.embeddings[:, 0, 0]
        inputs += (batch.positions - images.rotary_positions).sum(0)
    return inputs.tolist()


def _prompt_inputs(config, prompt, images):
    """Return what `_inputs` should give for a prompt, and what it should add to each later token."""
    inputs, lag, has_axes = list(prompt), 0, bool(images and config.vision.rotary_axes)
    for image in images:
        inputs[image.start : image.end] = map(int, fake_embeddings(image))
        if has_axes:
            for index in range(image.tokens):
                inputs[image.start + index] += lag + 3 * index - sum(divmod(index, image.columns))
            step = 3 * (image.tokens - max(image.columns, image.tokens // image.columns))
            inputs[image.end :] = [each + step for each in inputs[image.end :]]
            lag += step
    return inputs, lag


def _next_value(previous, token_id):
    return (previous * 48271 + token_id + 1) % MODULUS


def _weights(config):
    """Return what tells the weights "fake-1" from "fake-2". It starts every hash."""
    return 7 * int(config.weights_id.partition("-")[2] or 0)


def _seen_from(position, group):
    return 0 if group.window is None else max(0, position - group.window + 1)


def fake_mask(output):
    """Return the mask of a made-up grammar, which allows about half the tokens and depends on the whole output."""
    return (reduce(_next_value, output, 5) | 1 << len(output) % VOCAB_SIZE).to_bytes(VOCAB_SIZE // 8, "little")


def expected(config, prompt, sampling, sample=0, images=()):
    """The tokens of one sample."""
    values, output = [[g + _weights(config)] for g in range(len(config.layout.groups))], []
    state = SamplerState.after(sampling, sample, list(prompt), len(prompt))
    inputs, lag = _prompt_inputs(config, prompt, images)
    while len(output) < sampling.max_tokens:
        total = 0
        for group, own in zip(config.layout.groups, values, strict=True):
            for token_id in inputs[len(own) - 1 :]:
                own.append(_next_value(own[-1], token_id))
            total += config.layout.kv_heads * sum(own[1 + _seen_from(len(own) - 2, group) :])
        if config.layout.state:
            total += reduce(_next_value, inputs, _FIRST_STATE)
        mask = TokenMask(fake_mask(output)) if sampling.grammar else None
        [token] = sample_on_host(_LOGITS, [SampleTask(total % len(_LOGITS), state, mask)])
        output.append(token.id)
        inputs.append(token.id + lag)
        if sampling.finish_reason(token.id, len(output)):
            break
    return output


class FakeModel:
    progress = 0

    def __init__(self, config):
        self.layout, self.kv, self._weights = config.layout, self, _weights(config)
        self.values = np.full(((config.num_blocks + 1) * self.layout.block_size, self.layout.kv_heads), -1, np.int64)

    def discard(self, runs):
        for run in runs:
            self.values[run.start * self.layout.block_size : run.stop * self.layout.block_size] = -1

    def step(self, batch, tasks):
        return sample_on_host(self.forward(batch), tasks)

    def forward(self, batch):
        size, totals, written = self.layout.block_size, [], set()
        self._tentative, inputs = [], _inputs(batch)
        for sequence, row in enumerate(batch.table_rows):
            first, last = batch.query_starts[sequence : sequence + 2]
            start, end = int(batch.positions[first]), int(batch.positions[last - 1]) + 1
            wanted = [start + index - first for index in batch.logit_rows if first <= index < last]
            assert not batch.images or batch.images.last_seen[first:last].max() < end, "an image is divided"
            own_totals, positions = [0] * len(wanted), np.arange(end)
            for g, group in enumerate(self.layout.groups):
                slots = batch.block_tables[row, g][positions // size] * size + positions % size
                assert slots[_seen_from(start, group) :].min() >= size, "the null block is in use"
                blocks = set((slots[start:] // size).tolist())
                assert not blocks & written, "a block has two writers"
                written |= blocks
                values = [int(self.values[slots[start - 1], 0]) if start else g + self._weights]
                for token_id in inputs[first:last]:
                    values.append(_next_value(values[-1], token_id))
                self.values[slots[start:]] = np.array(values[1:])[:, None]
                for index, position in enumerate(wanted):
                    own_totals[index] += int(self.values[slots[_seen_from(position, group) : position + 1]].sum())
            if self.layout.state:
                blocks, tentative = batch.states.blocks[sequence], batch.states.tentative[sequence]
                assert blocks.all(), "the null block is in use"
                assert written.isdisjoint(blocks.tolist()), "a block has two writers"
                written |= set(blocks.tolist())
                states = self._run_state(blocks, start, inputs[first:last], tentative)
                own_totals = [total + states[1 + at - start] for total, at in zip(own_totals, wanted, strict=True)]
            totals += own_totals
        return _LOGITS[[total % len(_LOGITS) for total in totals]]

    def _run_state(self, blocks, start, token_ids, tentative):
        """Return the state before the tokens, and after each. All the slots of its blocks hold it, in every head."""
        held = self._blocks()[blocks]
        before = _FIRST_STATE if not start else int(held.min()) if held.min() == held.max() else -1
        states = list(accumulate(token_ids, _next_value, initial=before))
        self._blocks()[blocks] = states[-1 - tentative]
        self._tentative.append((blocks, states[-1 - tentative :]))
        return states

    def accept(self, counts):
        for (blocks, states), count in zip(self._tentative, counts, strict=True):
            self._blocks()[blocks] = states[count]

    def read(self, group, slots, heads, out):
        if group == self.layout.state_group:
            self._view(out, slots[:1], heads)[:] = 0
            self._view(out, slots[:1], heads)[: len(slots), 0] = self._blocks()[slots, 0, heads.start : heads.stop]
            return True
        self._view(out, slots, heads)[:] = self.values[slots, heads.start : heads.stop]
        return True

    def write(self, group, slots, heads, data):
        if group == self.layout.state_group:
            self._blocks()[slots, :, heads.start : heads.stop] = self._view(data, slots[:1], heads)[: len(slots)]
            return
        self.values[slots[slots >= 0], heads.start : heads.stop] = self._view(data, slots, heads)[0, slots >= 0]

    def copy_block(self, source, target):
        self._blocks()[target] = self._blocks()[source]

    def close(self):
        pass

    def _blocks(self):
        return self.values.reshape(-1, self.layout.block_size, self.layout.kv_heads)

    def _view(self, buffer, slots, heads):
        return np.frombuffer(buffer, np.int64).reshape(-1, len(slots), len(heads))
