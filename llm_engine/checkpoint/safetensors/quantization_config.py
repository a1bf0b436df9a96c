"""Read the `quantization_config` of a config.json, and refuse by name what no scheme of ours reads.

What it says of activations and of the KV cache is left aside: the engine has its own number formats for those.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from reprlib import repr as short_repr
from typing import Any

from llm_engine.checkpoint.json_files import optional_json
from llm_engine.checkpoint.safetensors.schemes import (
    AWQ,
    GPTQ,
    ModelOptNvfp4,
    Mxfp4,
    Nvfp4,
    OneBytePerWeight,
    PackedIntegers,
    PackedMxfp4,
    Scheme,
)
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import GROUP

MODELOPT_FILE = "hf_quant_config.json"

_BITS = (2, 3, 4, 5, 6, 8)
_INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")
_FP4_FORMATS = {"nvfp4-pack-quantized": (Nvfp4, 16), "mxfp4-pack-quantized": (PackedMxfp4, 32)}  # with their groups


class _Unsupported(Exception):
    """The message names the setting that we cannot read."""


def with_modelopt_file(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the content of a config.json, with ModelOpt's own file as its `quantization_config` if it has none."""
    if _stated(settings) or not (content := optional_json(folder / MODELOPT_FILE)):
        return settings
    stated = content.get("quantization", content)
    if isinstance(stated, dict) and not stated.get("quant_algo"):  # Only its KV cache was calibrated.
        return settings
    return settings | {"quantization_config": {"quant_method": "modelopt", "quantization": stated}}


def read_schemes(name: str, settings: dict[str, Any]) -> list[Scheme]:
    """Return the schemes that the checkpoint's matrices may have. A checkpoint that is not quantised has none."""
    if not (stated := _stated(settings)):
        return []
    method = _method(stated)
    remedy = "use an AWQ, GPTQ, FP8, NVFP4, compressed-tensors, GGUF or 16-bit checkpoint"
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


def _stated(settings: dict[str, Any]) -> Any:
    text = settings.get("text_config")
    return settings.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))


def _method(stated: Any) -> str:
    if isinstance(stated, dict):
        stated = stated.get("quant_method", "modelopt" if "quant_algo" in stated else "unnamed")
    return " ".join(str(stated)[:40].lower().split())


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
    return _with_twins([_gptq_scheme(each, shift, (2, 3, 4, 8)) for each in _variants(stated, "dynamic")])


def _variants(stated: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the settings, and then again with each of the changes that `key` makes for some modules."""
    return [stated, *(stated | each for each in (stated.get(key) or {}).values() if isinstance(each, dict))]


def _gptq_scheme(stated: dict[str, Any], zero_shift: int, widths: tuple[int, ...]) -> GPTQ:
    bits, group = _one_of("bits", stated.get("bits"), widths), _group(stated.get("group_size", 128))
    return GPTQ(bits, group, _one_of("sym", stated.get("sym", True), (True, False)), zero_shift)


def _with_twins(schemes: list[Scheme]) -> list[Scheme]:
    """Mark each symmetric scheme of GPTQ whose shapes an asymmetric one has too."""
    distinct = set(schemes)
    return [
        replace(each, has_asymmetric_twin=True)
        if isinstance(each, GPTQ) and each.symmetric and replace(each, symmetric=False) in distinct
        else each
        for each in schemes
    ]


def _auto_round(stated: dict[str, Any]) -> list[Scheme]:
    for setting in ("rotation_config", "spinquant_config", "hadamard_config"):
        if stated.get(setting):
            raise _Unsupported(f"a {setting}")
    # `extra_config` gives some modules other settings, or leaves them as floats.
    quantized = [each for each in _variants(stated, "extra_config") if each.get("bits", 4) < 16]
    if not quantized:
        raise _Unsupported("no scheme for its weights")
    return _with_twins(list(dict.fromkeys(map(_auto_round_scheme, quantized))))


def _auto_round_scheme(stated: dict[str, Any]) -> Scheme:
    packing = str(stated.get("packing_format") or stated.get("backend") or "auto").lower()
    data_type, bits, size = str(stated.get("data_type", "int")), stated.get("bits"), stated.get("group_size", 128)
    if "mlx" in packing or "fake" in packing or "marlin" in packing:
        raise _Unsupported(f"the packing_format {short_repr(packing)}")
    if data_type.startswith("nv_fp") and bits == 4:
        return Nvfp4(4, _one_of("group_size", size, (16,)), symmetric=True)
    if data_type.startswith("mx_fp") and bits == 4:
        return PackedMxfp4(4, _one_of("group_size", size, (32,)), symmetric=True)
    if data_type in ("fp", "fp8", "fp8_e4m3", "fp8_sym") and bits == 8:
        if isinstance(size, list):
            return _fp8_scheme(*_block(size))
        return _fp8_scheme(None if _one_of("group_size", size, (0, -1)) == 0 else 1)
    if not data_type.startswith("int") or "_dq" in data_type:
        raise _Unsupported(f"the data_type {short_repr(data_type)} in {short_repr(bits)} bits")
    if "awq" in packing:
        return AWQ(_one_of("bits", bits, (4,)), _group(size), symmetric=False)
    is_first_version = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
    return _gptq_scheme(stated, int(is_first_version), _BITS)


def _fp8(stated: dict[str, Any]) -> list[Scheme]:
    _one_of("the fmt", stated.get("fmt") or "e4m3", ("e4m3",))
    rows, group = _block(stated["weight_block_size"]) if stated.get("weight_block_size") else (None, None)
    return [_fp8_scheme(rows, group)]


def _fp8_scheme(scale_rows: int | None, group: int | None = None) -> Scheme:
    return OneBytePerWeight(8, group, symmetric=True, fp8=True, scale_rows=scale_rows)


def _modelopt(stated: dict[str, Any]) -> list[Scheme]:
    stated = stated.get("quantization", stated)
    is_mixed = stated.get("quant_algo") == "MIXED_PRECISION"
    layers = list((stated.get("quantized_layers") or {}).values()) if is_mixed else [stated]
    if not layers:
        raise _Unsupported("no quantized_layers")
    return list(dict.fromkeys(map(_modelopt_scheme, layers)))


def _modelopt_scheme(stated: dict[str, Any]) -> Scheme:
    algorithm, size = stated.get("quant_algo"), stated.get("group_size")
    match str(algorithm).upper():
        case "FP8":
            return _fp8_scheme(None)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return _fp8_scheme(1)
        case "FP8_PB_WO":
            return _fp8_scheme(*_block([size or 128] * 2))
        case "NVFP4" | "W4A16_NVFP4":
            return ModelOptNvfp4(4, _one_of("group_size", size or 16, (16,)), symmetric=True)
    raise _Unsupported(f"the quant_algo {short_repr(algorithm)}")


def _compressed_tensors(stated: dict[str, Any]) -> list[Scheme]:
    _one_of("the sparsity format", (stated.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    if stated.get("transform_config"):
        raise _Unsupported("a transform_config")
    schemes: list[Scheme] = []
    for each in (stated.get("config_groups") or {}).values():
        if not (weights := each.get("weights")):
            continue
        layout = each.get("format") or stated.get("format")
        _one_of("the format", layout, (*_INTEGER_FORMATS, "float-quantized", *_FP4_FORMATS))
        if layout in _FP4_FORMATS:
            kind, fixed_group = _FP4_FORMATS[layout]
            _one_of("symmetric", weights.get("symmetric", True), (True,))
            schemes.append(kind(4, _one_of("group_size", weights.get("group_size"), (fixed_group,)), symmetric=True))
            continue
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
    "fbgemm_fp8": lambda stated: [_fp8_scheme(1)],
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "modelopt": _modelopt,
    "mxfp4": lambda stated: [Mxfp4(4, 32, symmetric=True)],
    "compressed-tensors": _compressed_tensors,
}
