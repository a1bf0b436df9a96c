"""The encoder families. They attend in both directions, so they keep no KV, and an input runs whole in one step."""

from typing import Any

ENCODER_TYPES = (  # by `model_type`
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "modernbert",
    "distilbert",
    "mpnet",
    "electra",
    "albert",
    "deberta-v2",
)


def is_encoder(settings: dict[str, Any]) -> bool:
    """Tell whether a config.json describes an encoder. Most of these families can be set up as decoders too."""
    return settings.get("model_type") in ENCODER_TYPES and not settings.get("is_decoder")
