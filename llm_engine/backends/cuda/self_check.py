"""A fast path is compared with the plain one at start, since few of the GPUs and drivers that it meets are tested."""

import logging
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from llm_engine.config import EngineConfig
from llm_engine.spec.batch import Batch
from llm_engine.spec.formats import DType

logger = logging.getLogger("clusterctl.engine")
Forward = Callable[[Batch], Tensor]

_PROMPT_CHUNKS = (70, 20)  # With the decode step they reach each tile size of the kernels, and two splits of attention.
# Rounding alone moves the logits of a deep model by a fraction of these shares, and a wrong kernel by about their size.
_TOLERANCES: dict[DType, float] = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.2}


def passes_self_check(config: EngineConfig, name: str, fast: Forward, plain: Forward) -> bool:
    """Run a prompt and a decode step both ways, and warn if `fast` fails or differs. The KV pool must be unused."""
    batches = _probe(config)
    try:
        results = [fast(batch).clone() for batch in batches]  # It goes first, so that it finds no KV but its own.
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton, its C compiler and the driver each have errors of their own.
        logger.warning("Running more slowly, without %s, which failed at start: %r", name, failure)
        return False
    expected = (plain(batch) for batch in batches)
    errors = [(result - own).norm() / own.norm() for result, own in zip(results, expected, strict=True)]
    error = float(torch.stack(errors).max())
    if error <= _TOLERANCES[config.layout.dtype]:
        return True
    logger.warning("Running more slowly, without %s, whose logits at start were off by %.0f%%.", name, 100 * error)
    return False


def _probe(config: EngineConfig) -> list[Batch]:
    """Return the steps of one sequence in the pool's first blocks."""
    layout, prompt = config.layout, min(sum(_PROMPT_CHUNKS), config.token_budget, config.max_model_len - 1)
    token_ids = np.random.default_rng(0).integers(config.vocab_size, size=prompt + 1, dtype=np.int32)
    blocks = np.arange(len(layout.groups) * layout.blocks_for(prompt + 1), dtype=np.int32) + 1
    return [
        Batch(
            token_ids=token_ids[start:end],
            positions=np.arange(start, end, dtype=np.int32),
            query_starts=np.array([0, end - start], np.int32),
            table_rows=np.zeros(1, np.int32),
            block_tables=blocks.reshape(1, len(layout.groups), -1),
            logit_rows=np.arange(end - start, dtype=np.int32),
        )
        for start, end in pairwise(sorted({0, min(_PROMPT_CHUNKS[0], prompt), prompt, prompt + 1}))
    ]
