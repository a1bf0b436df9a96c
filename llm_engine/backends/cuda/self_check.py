"""A fast path is compared with the plain one at start, since few of the GPUs and drivers that it meets are tested."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from llm_engine.config import EngineConfig
from llm_engine.spec.batch import PROBE_TOKENS, Batch, Ints
from llm_engine.spec.formats import DType

logger = logging.getLogger("clusterctl.engine")
Forward = Callable[[Batch], Tensor]
Results = Iterable[tuple[Tensor, Tensor]]
"""Pairs of a fast path's result and the right one. Each of their rows must agree."""

_PROMPT_CUTS = (70, 90)  # With the rest of the prompt and the decode step, they reach each tile size of the kernels.
# Rounding alone moves the logits of a deep model by a fraction of these shares, and a wrong kernel by about their size.
_DEEP_TOLERANCES: dict[DType, float] = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.2}
# These are for one kernel alone, and for the same kernels launched in another way.
_TIGHT_TOLERANCES: dict[DType, float] = {"float32": 1e-4, "float16": 0.003, "bfloat16": 0.02}


def passes_self_check(config: EngineConfig, name: str, fast: Forward, plain: Forward) -> bool:
    """Run a prompt and a decode step both ways, and warn if `fast` fails or differs. The KV pool must be unused."""

    def results() -> Iterator[tuple[Tensor, Tensor]]:
        batches = _probe(config)
        found = [fast(batch).clone() for batch in batches]  # It goes first, so that it finds no KV but its own.
        for batch, own in zip(batches, found, strict=True):
            yield own.flatten(), plain(batch).flatten()

    return _agree(name, results(), _DEEP_TOLERANCES[config.layout.dtype])


def passes_tight_check(config: EngineConfig, name: str, results: Results) -> bool:
    """Warn if computing the results fails, or if any row of them is off by more than the rounding of one kernel."""
    return _agree(name, results, _TIGHT_TOLERANCES[config.layout.dtype])


def decode_batch(config: EngineConfig, sequences: int) -> Batch:
    """Return a decode step in which the sequences share their blocks, and each is one token longer than the last."""
    token_ids, tables = _probe_sequence(config)
    positions = (index % len(token_ids) for index in range(sequences))
    return probe_batch(token_ids, [range(each, each + 1) for each in positions], tables.repeat(sequences, axis=0))


def _agree(name: str, results: Results, tolerance: float) -> bool:
    try:
        errors = [((own - right).norm(dim=-1) / right.norm(dim=-1)).max() for own, right in results]
        error = float(torch.stack(errors).max())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton, its C compiler and the driver each have errors of their own.
        logger.warning("Running more slowly, without %s, which failed at start: %r", name, failure)
        return False
    if error <= tolerance:
        return True
    logger.warning("Running more slowly, without %s, whose results at start were off by %.2g%%.", name, 100 * error)
    return False


def _probe(config: EngineConfig) -> list[Batch]:
    """Return the chunks of one prompt, and a decode step after it."""
    token_ids, tables = _probe_sequence(config)
    prompt = len(token_ids) - 1
    cuts = sorted({0, *(min(cut, prompt) for cut in _PROMPT_CUTS), prompt, prompt + 1})
    return [probe_batch(token_ids, [range(start, end)], tables) for start, end in pairwise(cuts)]


def _probe_sequence(config: EngineConfig) -> tuple[Ints, Ints]:
    """Return the tokens and the block tables of a sequence in the pool's first blocks."""
    layout, groups = config.layout, len(config.layout.groups)
    room = config.num_blocks // groups * layout.block_size
    length = min(PROBE_TOKENS, room, config.token_budget + 1, config.max_model_len)
    token_ids = np.random.default_rng(0).integers(config.vocab_size, size=length, dtype=np.int32)
    return token_ids, np.arange(1, groups * layout.blocks_for(length) + 1, dtype=np.int32).reshape(1, groups, -1)


def probe_batch(token_ids: Ints, spans: list[range], tables: Ints) -> Batch:
    """Return a step over these positions of one list of tokens, with a sequence for each span."""
    positions = np.concatenate(spans, dtype=np.int32)
    return Batch(
        token_ids=token_ids[positions],
        positions=positions,
        query_starts=np.cumsum([0, *map(len, spans)], dtype=np.int32),
        table_rows=np.arange(len(spans), dtype=np.int32),
        block_tables=tables,
        logit_rows=np.arange(len(positions), dtype=np.int32),
    )
