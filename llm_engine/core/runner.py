"""Executes step plans on a model, and keeps the persistent batch between them."""

from dataclasses import dataclass

import numpy as np

from llm_engine.core.step import Drawn, StepPlan, Work
from llm_engine.models.base import Batch, Logits, Model
from llm_engine.sampling.logprobs import score
from llm_engine.sampling.sampler import Sampler, SamplerState
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token


@dataclass
class Row:
    token_ids: list[int]
    sampling: Sampling
    states: list[SamplerState]  # one for each sample


class Runner:
    """Used by one thread at a time, but for `prepare`."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self.model = model
        self._sampler = Sampler(config)
        self._rows: dict[int, Row] = {}
        layout = config.layout
        shape = (config.max_num_seqs, len(layout.groups), layout.blocks_for(config.max_model_len))
        self._block_tables = np.zeros(shape, np.int32)

    def prepare(self, sampling: Sampling) -> None:
        """Do the slow part of admitting a sequence, its grammar, on any thread. Raises RequestError."""
        self._sampler.prepare(sampling)

    def execute(self, plan: StepPlan) -> list[Drawn]:
        for row, token_ids, prompt_len, sampling, samples in plan.admissions:
            states = [self._sampler.start(sampling, sample, token_ids, prompt_len) for sample in samples]
            self._rows[row] = Row(token_ids, sampling, states)
        for row, group, first, blocks in plan.new_blocks:
            self._block_tables[row, group, first : first + len(blocks)] = blocks
        for source, target in plan.copies:
            self.model.kv.copy_block(source, target)

        logits = self.model.forward(self._batch(plan.work))
        results, first = [], 0
        for work in plan.work:
            count = max(0, work.end - work.logits_from)
            results.append(self._draw(work, logits[first : first + count]))
            first += count
        return results

    def _batch(self, works: list[Work]) -> Batch:
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        starts = [0]
        for row, start, end, logits_from in works:
            token_ids += self._rows[row].token_ids[start:end]
            positions += range(start, end)
            logit_rows += range(starts[-1] + logits_from - start, len(token_ids))
            starts.append(len(token_ids))
        return Batch(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            query_starts=np.array(starts, np.int32),
            table_rows=np.array([work.row for work in works], np.int32),
            block_tables=self._block_tables,
            logit_rows=np.array(logit_rows, np.int32),
        )

    def _draw(self, work: Work, logits: Logits) -> Drawn:
        """Logits of known tokens score the prompt; those of the last token draw the next."""
        row = self._rows[work.row]
        scores: list[Token] = []
        if targets := row.token_ids[work.logits_from + 1 : work.end + 1]:
            scored = score(logits[: len(targets)], targets, row.sampling.prompt_logprobs or 0)
            if isinstance(scored, RequestError):
                return Drawn([], [], scored)
            scores = scored
        tokens = []
        if work.end == len(row.token_ids):
            for state in row.states:
                [token] = self._sampler.sample(logits[-1:], [state])
                if isinstance(token, RequestError):
                    return Drawn([], [], token)
                tokens.append(token)
            row.token_ids += [token.id for token in tokens[:1]]
        return Drawn(tokens, scores)
