"""These functions store a checkpoint's matrices in each quantised scheme of safetensors files.

Each returns the `quantization_config`, and a function that turns a matrix into its module's tensors and the values
that those stand for. The values come from the compressed-tensors library, except for GPTQ, which it cannot read.
"""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file


def write_quantized(source, target, scheme):
    """Write `target/quantized`, and `target/exact` with the same values in float32. Return both folders."""
    config, store = scheme
    quantized, exact = (shutil.copytree(source, target / name) for name in ("quantized", "exact"))
    stored, values = {}, load_file(source / "model.safetensors")
    for name, weight in values.items():
        if name.endswith("_proj.weight"):
            parts, values[name] = store(weight)
            named = {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
            stored = named | stored  # a bias of the model's own stays
        else:
            stored[name] = weight
    save_file(stored, quantized / "model.safetensors")
    save_file({name: value.contiguous() for name, value in values.items()}, exact / "model.safetensors")
    settings = json.loads((source / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return quantized, exact


def compressed(layout, scale_dtype=torch.bfloat16, **arguments):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    weights, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)
    groups = {"group_0": scheme.model_dump(mode="json")}

    def store(weight):
        outputs, inputs = weight.shape
        whole = outputs if weights.strategy == "tensor" else 1
        rows, columns = weights.block_structure or (whole, weights.group_size or inputs)
        blocks = weight.view(outputs // rows, rows, -1, columns)
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
        if weights.strategy == "tensor":
            scale, zero_point = scale.flatten(), zero_point.flatten()
        scale = scale.to(scale_dtype)
        parts = {"weight": weight, "weight_scale": scale.float(), "weight_zero_point": zero_point}
        parts = compressor.compress(parts, scheme)
        return parts | {"weight_scale": scale}, compressor.decompress(parts, scheme)["weight"].float()

    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, store


def block_fp8(block):
    def store(weight):
        grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
        scales = torch.rand(grid, generator=_seeded(weight)) / 100 + 0.005
        parts = {"weight": (weight * 100).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
        reader = FP8BlockDequantizer(targets=["m"], weight_block_size=block, dtype=torch.float32)
        return parts, reader.process({f"m.{name}": part for name, part in parts.items()})["m.weight"]

    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}, store


def awq(group_size):
    def store(weight):
        (outputs, inputs), seed = weight.shape, _seeded(weight)
        qweight, qzeros = (
            torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32, generator=seed)
            for rows in (inputs, inputs // group_size)
        )
        scales = (torch.rand(len(qzeros), outputs, generator=seed) / 50).half()
        converted = AutoAWQConverter(group_size=group_size).process(
            {"m.qweight": qweight, "m.qzeros": qzeros, "m.scales": scales.float()}
        )
        scheme = QuantizationScheme(
            targets=[], weights=QuantizationArgs(num_bits=4, group_size=group_size, symmetric=False)
        )
        parts = {name.removeprefix("m."): part for name, part in converted.items()}
        values = BaseCompressor.get_value_from_registry("pack-quantized").decompress(parts, scheme)["weight"]
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values

    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}, store


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    config = {"quant_method": "gptq"} | locals()

    def pack(rows):
        numbers = [sum(value << bits * place for place, value in enumerate(row)) for row in rows.tolist()]
        content = b"".join(number.to_bytes(rows.shape[1] * bits // 8, "little") for number in numbers)
        return torch.frombuffer(bytearray(content), dtype=torch.int32).view(len(rows), -1)

    def store(weight):
        (outputs, inputs), seed = weight.shape, _seeded(weight)
        size = inputs if group_size == -1 else group_size
        groups = (torch.randperm(inputs, generator=seed) if desc_act else torch.arange(inputs)) // size
        shape, middle = (int(groups.max()) + 1, outputs), 2 ** (bits - 1)
        zeros = torch.full(shape, middle) if sym else torch.randint(0, 2**bits, shape, generator=seed)
        scales = ((torch.rand(shape, generator=seed) + 1) / 4 / middle).half()
        codes = ((weight.T / scales[groups]).round().long() + zeros[groups]).clamp(0, 2**bits - 1)
        stored_zeros = (zeros - int(checkpoint_format == "gptq")) % 2**bits
        parts = {"qweight": pack(codes.T).T, "qzeros": pack(stored_zeros), "scales": scales, "g_idx": groups.int()}
        return parts | {"bias": torch.zeros(outputs)}, (scales[groups].float() * (codes - zeros[groups])).T

    return config, store


def _seeded(weight):
    return torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
