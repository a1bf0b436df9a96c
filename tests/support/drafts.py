"""A draft model for the fake model, which knows that model's logits and spoils some of them."""

from dataclasses import replace

import numpy as np

from llm_engine.speculation.draft_model import DraftModel
from tests.support.fake_model import VOCAB_SIZE, FakeModel


def with_draft_model(config, seed=0):
    """Every fourth seed gives the draft model so short a context that its window must move."""
    layout = replace(config.layout, caches=tuple(config.layout.kv.values()))  # A draft model has no recurrent state.
    tokens = 64 if seed % 4 == 3 else 768
    blocks = 3 * len(layout.groups) * layout.blocks_for(tokens)
    draft = replace(
        config, layout=layout, max_model_len=tokens, max_num_seqs=3, num_blocks=blocks, token_budget=100, weight_bytes=1
    )
    return replace(config, speculate=True, draft=draft, weight_bytes=20)


class SpoiltModel(FakeModel):
    def forward(self, batch):
        logits, spoilt = super().forward(batch), batch.positions[batch.logit_rows] % 5 == 0
        return np.where(spoilt[:, None], logits[:, ::-1], logits)


def fake_draft_model(config):
    return config.draft and DraftModel(config.draft, SpoiltModel(config.draft), VOCAB_SIZE)
