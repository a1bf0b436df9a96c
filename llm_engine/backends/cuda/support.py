"""Which decoders the GPU kernels run. Each kind of layer declares its part in its own `cuda.py`.

`OPTIONS` there names the optional fields of its spec that its kernels follow, so a new field is not supported until
it is named. `GRAPH_OBSTACLE` is None if a CUDA graph can hold the layer, and otherwise a note for the user.
"""

import msgspec

from llm_engine.layers.graph import Decoder
from llm_engine.layers.operation import implementation


def unsupported_feature(decoder: Decoder) -> str | None:
    """Name something in the decoder that the kernels do not cover, if there is anything."""
    for operation in (*decoder.preludes, *decoder.operations):
        kernels = implementation(type(operation), "cuda")
        if kernels is None:
            return operation.title
        for field in msgspec.structs.fields(operation):
            is_set = not field.required and getattr(operation, field.name) != field.default
            if is_set and field.name not in {"shard", *kernels.OPTIONS}:
                return f"{operation.title} with {field.name.replace('_', ' ')}"
    if not all(len(sublayer.branches) == 1 and not sublayer.factor for sublayer in decoder.sublayers):
        return "sublayers that stand side by side or scale the residual stream"
    return None


def graph_obstacle(decoder: Decoder) -> str | None:
    """Say why no CUDA graph can hold a step of a supported decoder, or return None if one can."""
    notes = (implementation(type(operation), "cuda").GRAPH_OBSTACLE for operation in decoder.operations)
    return next(filter(None, notes), None)
