"""Read the `quantization_config` of a config.json, and refuse by name what no scheme of ours reads.

What it says of activations and of the KV cache is left aside: the engine has its own number formats for those.
"""

from collections.abc import Callable
from reprlib import repr as short_repr
from typing import Any

from llm_engine.checkpoint.safetensors.schemes import AWQ, GPTQ, Mxfp4, OneBytePerWeight, PackedIntegers, Scheme
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import GROUP

_BITS = (2, 3, 4, 5, 6, 8)
_INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")


class _Unsupported(Exception):
    """The message names the setting that we cannot read."""


def read_schemes(name: str, settings: dict[str, Any]) -> list[Scheme]:
    """Return the schemes that the checkpoint's matrices may have. A checkpoint that is not quantised has none."""
    text = settings.get("text_config")
    stated = settings.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not stated:
        return []
    method = str(stated.get("quant_method", "unnamed") if isinstance(stated, dict) else stated)[:40].lower()
    method, remedy = " ".join(method.split()), "use an AWQ, GPTQ, FP8, compressed-tensors, GGUF or 16-bit checkpoint"
    if method not in _METHODS:
        raise StartError(f"{name} is quantised ({method}), which is not supported; {remedy}")
    try:
        return _METHODS[method](stated)
    except _Unsupported as error:
        raise StartError(f"{name} is quantised ({method}) with {error}, which is not supported; {remedy}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise StartError(
            f"{name} is quantised ({method}), but its quantization_config is malformed; correct it"
        ) from error


def _awq(stated: dict[str, Any]) -> list[Scheme]:
    _one_of("the version", str(stated.get("version") or stated.get("format") or "gemm").lower(), ("gemm",))
    _one_of("zero_point", stated.get("zero_point", True), (True,))
    bits = _one_of("bits", stated.get("bits", stated.get("w_bit", 4)), (4,))
    return [AWQ(bits, _group(stated.get("group_size", stated.get("q_group_size", 128))), symmetric=False)]


def _gptq(stated: dict[str, Any]) -> list[Scheme]:
    layout = "marlin" if stated.get("is_marlin_format") else stated.get("checkpoint_format") or stated.get("format")
    shift = int(_one_of("the checkpoint_format", str(layout or "gptq").lower(), ("gptq", "gptq_v2")) == "gptq")
    _one_of("the rotation", stated.get("rotation"), (None,))
    # `dynamic` gives some modules other settings. Their tensors' shapes tell which.
    variants = [stated, *(stated | each for each in (stated.get("dynamic") or {}).values() if isinstance(each, dict))]
    return [
        GPTQ(
            _one_of("bits", each.get("bits"), (2, 3, 4, 8)),
            _group(each.get("group_size", 128)),
            _one_of("sym", each.get("sym", True), (True, False)),
            shift,
        )
        for each in variants
    ]


def _fp8(stated: dict[str, Any]) -> list[Scheme]:
    _one_of("the fmt", stated.get("fmt") or "e4m3", ("e4m3",))
    rows, group = _block(stated["weight_block_size"]) if stated.get("weight_block_size") else (None, None)
    return [OneBytePerWeight(8, group, symmetric=True, fp8=True, scale_rows=rows)]


def _compressed_tensors(stated: dict[str, Any]) -> list[Scheme]:
    _one_of("the sparsity format", (stated.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    if stated.get("transform_config"):
        raise _Unsupported("a transform_config")
    schemes: list[Scheme] = []
    for each in (stated.get("config_groups") or {}).values():
        if not (weights := each.get("weights")):
            continue
        layout = _one_of(
            "the format", each.get("format") or stated.get("format"), (*_INTEGER_FORMATS, "float-quantized")
        )
        fp8 = _one_of("the type", weights.get("type", "int"), ("int", "float")) == "float"
        bits = _one_of("num_bits", weights.get("num_bits", 8), (8,) if fp8 else _BITS)
        symmetric = _one_of("symmetric", weights.get("symmetric", True), (True,) if fp8 else (True, False))
        packed, size = layout == "pack-quantized", weights.get("group_size")
        strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
        _one_of("the strategy", strategy, ("channel", "group") if packed else ("tensor", "channel", "group", "block"))
        rows = None if strategy == "tensor" else 1
        group = _group(size) if strategy == "group" else None
        if strategy == "block":
            rows, group = _block(weights.get("block_structure"))
        if packed and fp8:
            raise _Unsupported("packed floating-point weights")
        schemes.append(
            PackedIntegers(bits, group, symmetric) if packed else OneBytePerWeight(bits, group, symmetric, fp8, rows)
        )
    if not schemes:
        raise _Unsupported("no scheme for its weights")
    return schemes


def _one_of(setting: str, value: Any, choices: tuple[object, ...]) -> Any:
    if not any(type(value) is type(each) and value == each for each in choices):
        raise _Unsupported(f"{setting} {short_repr(value)}")
    return value


def _group(size: object) -> int | None:
    if size in (-1, None):
        return None
    if type(size) is not int or not 0 < size < 2**31 or size % GROUP:
        raise _Unsupported(f"groups of {short_repr(size)} weights (not a multiple of {GROUP})")
    return size


def _block(shape: Any) -> tuple[int, int | None]:
    rows, inputs = map(int, shape.split("x")) if isinstance(shape, str) else shape
    if type(rows) is not int or not 0 < rows < 2**31:
        raise _Unsupported(f"blocks of {short_repr(rows)} rows")
    return rows, _group(inputs)


_METHODS: dict[str, Callable[[dict[str, Any]], list[Scheme]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "mxfp4": lambda stated: [Mxfp4(4, 32, symmetric=True)],
    "compressed-tensors": _compressed_tensors,
}
