"""Decide which matrices of a model are quantised, in which formats, and what they then take."""

from collections import Counter
from dataclasses import replace
from math import prod

from llm_engine.cache.spec import FLOAT_BYTES
from llm_engine.checkpoint.quantization.quantize import choose_formats
from llm_engine.checkpoint.quantization.quantized import cut_format
from llm_engine.config import EngineOptions
from llm_engine.layers.parts import Linear, Matrix, Norm, Shard
from llm_engine.model_facts import ModelFacts
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES, GROUP, DType, WeightFormat


def with_quantization(options: EngineOptions, facts: ModelFacts) -> tuple[ModelFacts, str]:
    """Return the facts with the formats that the engine will hold, and the name that users see for those."""
    asked, stored = options.quantization, _stored_quantization(facts)
    if asked in ("none", stored):
        return facts, stored
    if facts.decoder is None:
        raise StartError(
            f"--quantization {asked} needs the tuned decoder, which does not cover {facts.fallback_reason}; "
            f"leave the flag out, and {options.model} runs through Transformers"
        )
    if facts.weight_formats:
        raise StartError(
            f"{options.model} is already quantised ({stored}), and --quantization {asked} would round it again; "
            "leave the flag out, or use the model's 16-bit checkpoint"
        )
    return replace(facts, weight_formats=choose_formats(asked, facts.decoder)), asked


def rank_weight_bytes(model: str, facts: ModelFacts, weight_dtype: DType, degree: int = 1) -> list[int]:
    """Return the memory that each rank's weights take. Raise `StartError` if a format cannot be split that way."""
    if facts.decoder is None:
        return [facts.parameters * DTYPE_BYTES[weight_dtype]]
    whole_shapes = facts.decoder.shapes()

    def matrix_bytes(part: Matrix) -> int:
        if not (stored := facts.weight_formats.get(part.name)):
            return prod(part.shape) * DTYPE_BYTES[weight_dtype]
        if not (own := cut_format(stored, part.inputs, whole_shapes[part.name][1])):
            cause = "its columns are reordered" if stored.permuted else f"it would cut a group of {GROUP} weights"
            raise StartError(
                f"a tensor-parallel degree of {degree} cannot split the quantised {part.name} of {model}, since "
                f"{cause}; lower --tp, or use weights that are not quantised"
            )
        return len(part.outputs) * own.row_bytes(len(part.inputs))

    def weight_bytes(weight: Norm | Linear) -> int:
        return weight.size * FLOAT_BYTES if isinstance(weight, Norm) else sum(map(matrix_bytes, weight.parts))

    shards = (Shard(rank, degree, quantized=bool(facts.weight_formats)) for rank in range(degree))
    return [sum(map(weight_bytes, facts.decoder.for_shard(shard).weights())) for shard in shards]


def _stored_quantization(facts: ModelFacts) -> str:
    """Name a checkpoint's own quantisation by the kind of code that most of its weights have, such as `int4`."""
    if not (facts.decoder and facts.weight_formats):
        return "none"
    weights: Counter[str] = Counter()
    for name, shape in facts.decoder.shapes().items():
        if stored := facts.weight_formats.get(name):
            weights[_kind_of_code(stored)] += prod(shape)
    return weights.most_common(1)[0][0]


def _kind_of_code(stored: WeightFormat) -> str:
    if stored.levels == "fp4":
        return "nvfp4" if stored.fp8_multipliers else "mxfp4"
    if stored.levels in ("linear", "iq4"):
        return f"int{stored.bits}"
    return stored.levels
