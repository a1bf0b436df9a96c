"""The ways in which the Granites depart from Llama."""

from llm_engine.checkpoint.gguf.draft import Draft
from llm_engine.checkpoint.gguf.metadata import Positive

_HAS_ROTATION = "rope.scaling.finetuned"  # A Granite gives the key this meaning.


def multipliers(draft: Draft) -> None:
    hparams = draft.hparams
    draft.settings |= {
        "attention_multiplier": hparams.get("attention.scale", Positive, draft.settings["head_dim"] ** -0.5),
        "embedding_multiplier": hparams.get("embedding_scale", Positive, 1.0),
        "residual_multiplier": hparams.get("residual_scale", Positive, 1.0),
        "logits_scaling": hparams.get("logit_scale", Positive),
    }
    if not hparams.get(_HAS_ROTATION, bool, True):
        draft.unfollowed[_HAS_ROTATION] = "a Granite without a rotary embedding"
