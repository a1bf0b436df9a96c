"""The runner's tables of recurrent state, for a model that has any.

Attention can compute a token twice, but a state takes each token in only once. So a token that may be taken back is
tentative: the step gives its logits and leaves the state before it, and the runner then accepts it or not.
"""

import numpy as np

from llm_engine.backends.base import RecurrentModel
from llm_engine.config import EngineConfig
from llm_engine.core.step import SampledTokens, ScheduledTokens
from llm_engine.spec.batch import States


class StateTables:
    """The state blocks of each row of the persistent batch."""

    def __init__(self, config: EngineConfig, model: RecurrentModel) -> None:
        self.blocks = np.zeros((config.max_num_seqs, config.layout.state_blocks), np.int32)
        self._model = model

    def for_step(self, all_scheduled: list[ScheduledTokens]) -> States:
        """Describe a step's states. A draft is tentative, and so is a token that a late mask would defer."""
        tentative = [each.num_drafted + (1 if each.mask and each.mask.value is None else 0) for each in all_scheduled]
        return States(self.blocks[[each.row for each in all_scheduled]], np.array(tentative, np.int32))

    def settle(self, states: States, all_scheduled: list[ScheduledTokens], all_sampled: list[SampledTokens]) -> None:
        """Take into the states the tentative tokens that the scheduler will count as computed."""
        taken_back = [
            scheduled.end + scheduled.num_drafted - scheduled.computed_after(sampled)
            for scheduled, sampled in zip(all_scheduled, all_sampled, strict=True)
        ]
        accepted = states.tentative - np.array(taken_back, np.int32)
        if accepted.any():
            self._model.accept(accepted)
