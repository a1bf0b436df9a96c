"""A weights id names, by content, the weights that give an answer: `MODEL`, or `MODEL+ADAPTER`.

It is the same on every cluster that serves these weights, whatever their names, the machines and the dtype.
"""

from hashlib import sha256

import msgspec

from llm_engine.config import EngineConfig

WEIGHTS_HEADER = "clusterctl-weights-id"
_DIGITS = 16


def weights_id(config: EngineConfig, adapter_id: str) -> str:
    """Return the id of the model with this adapter. Batch outputs store it, so what it hashes must stay."""
    recipe = "" if config.quantizer_version is None else config.quantization
    default_id = config.default_adapter.id if config.default_adapter else ""
    model = sha256(f"{config.weights_id} {recipe} {default_id}".encode()).hexdigest()[:_DIGITS]
    return model if adapter_id == default_id else f"{model}+{adapter_id[:_DIGITS]}"


def system_fingerprint(config: EngineConfig, adapter_id: str) -> str:
    """Return what an answer shows of what computed it: the weights, the adapter, the arithmetic and any pooling."""
    parts = weights_id(config, adapter_id), config.fingerprint, msgspec.json.encode(config.pooling, order="sorted")
    return "fp_" + sha256(msgspec.json.encode(parts)).hexdigest()[:_DIGITS]


def model_part(weights: str) -> str:
    """Return the part of a weights id that all adapters of one model share."""
    return weights.partition("+")[0]
