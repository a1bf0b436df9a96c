"""These functions store a checkpoint's matrices in each quantised scheme of safetensors files.

Each returns the `quantization_config`, and a function that turns a matrix into its module's tensors and the values
that those stand for. The values come from the compressed-tensors library, except for GPTQ, which it cannot read.
"""

import json
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer import FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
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


def compressed_fp4(preset):
    """`preset` is NVFP4 or MXFP4. The library's own way back would round the values to bfloat16."""
    scheme, layout = preset_name_to_scheme(preset, ["Linear"]), f"{preset.lower()}-pack-quantized"
    groups = {"group_0": scheme.model_dump(mode="json")}

    def store(weight):
        blocks = weight.view(len(weight), -1, scheme.weights.group_size)
        whole = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4" else None
        scale, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, whole)
        parts = {"weight": weight, "weight_scale": scale} | ({} if whole is None else {"weight_global_scale": whole})
        parts = BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)
        levels = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, torch.float32)
        scale = decompress_mx_scale(parts["weight_scale"]) if whole is None else parts["weight_scale"]
        return parts, dequantize(levels, scale.float(), args=scheme.weights, global_scale=whole)

    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, store


def modelopt(algorithm):
    def store_fp8(weight):
        outputs, inputs = weight.shape
        shape = {"FP8": (), "FP8_PER_CHANNEL_PER_TOKEN": (outputs,), "FP8_PB_WO": (outputs // 32, 1, inputs // 32, 1)}
        scale = torch.rand(shape[algorithm], generator=_seeded(weight)) / 100 + 0.005
        codes = (weight * 100).to(torch.float8_e4m3fn)
        if algorithm == "FP8_PB_WO":
            values = (codes.float().view(outputs // 32, 32, -1, 32) * scale).view(outputs, inputs)
        else:
            values = codes.float() * scale.view(-1, 1)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, values

    def store_nvfp4(weight):
        packed, _ = compressed_fp4("NVFP4")[1](weight)
        codes, scales, whole = packed["weight_packed"], packed["weight_scale"], 1 / packed["weight_global_scale"][0]
        levels = unpack_fp4_from_uint8(codes, *weight.shape, torch.float32)
        parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
        return parts, levels * (scales.float() * whole).repeat_interleave(16, 1)

    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    config["group_size"] = {"NVFP4": 16, "FP8_PB_WO": 32}.get(algorithm)
    return config, store_nvfp4 if algorithm == "NVFP4" else store_fp8


def keep_config_apart(folder):
    """Move the `quantization_config` to the file where older versions of ModelOpt alone put it."""
    settings = json.loads((folder / "config.json").read_text())
    stated = settings.pop("quantization_config")
    del stated["quant_method"]
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": stated}))
    (folder / "config.json").write_text(json.dumps(settings))


def auto_round(scheme, **settings):
    """Return another scheme's tensors under a config of AutoRound."""
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"} | settings, scheme[1]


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
