"""The few steps that a worker times before it serves, so that its first plans rest on measurements."""

from collections.abc import Iterator

from llm_engine.config import EngineConfig
from llm_engine.core.scheduler import Scheduler
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling

_BATCH_ROWS = 8
_ANSWER_TOKENS = 3


def calibration_batches(config: EngineConfig, scheduler: Scheduler) -> Iterator[list[Sequence]]:
    """Yield a prompt, a batch of streams and a lone stream. Each must be run to its end before the next is taken."""
    length = min(max(2, config.token_budget // 4), config.max_model_len - _ANSWER_TOKENS)
    if length < 1:
        return
    prompt = [position % config.vocab_size for position in range(length)]
    if config.pooling:
        for tokens in 2 * (prompt, prompt[:1]):
            pool_from = len(tokens) - 1 if config.gives_logits else 0
            yield [SequenceGroup(EngineRequest("", tokens, Sampling(0), pool_from=pool_from)).prefill(keep=False)]
    else:
        group = SequenceGroup(EngineRequest("", prompt, Sampling(_ANSWER_TOKENS, temperature=0.0)))
        for rows in (min(_BATCH_ROWS, config.max_num_seqs), 1):
            yield [prefill := group.prefill(keep=True)]
            yield [group.resume(0, row % config.vocab_size, prefill.reservation) for row in range(rows)]
            scheduler.allocator.pool.clear_index()
    scheduler.allocator.pool.clear_index()
