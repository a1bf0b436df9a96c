"""Computes the digests of logits and KV that goldens.json holds, for every instruction set.

Arm's instructions run under qemu. AVX-512's float kernels are emulated on any host with AVX2: the kernels use no
fast-math, so their bits follow from their LLVM IR and not from the registers that run it, and their own lanes and tiles
are compiled for AVX2. Only the two bfloat16 instructions have no equal there, and are replaced by what Intel's manual
says that they compute.

An emulation's goldens say nothing of a real processor, so real instructions have goldens of their own.
"""

import json
import re
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm

from tests.release import internals
from tests.release.checkpoints import token_ids, write_checkpoint

FILE = Path(__file__).with_name("goldens.json")
TOKENS = 530  # This many cross an edge of attention's segments on every instruction set.
# A model's name may end with its quantisation, and a dtype with that of the KV cache.
_FLOAT_MODELS = (
    ("gemma2", "bfloat16"),
    ("qwen3", "bfloat16"),
    ("qwen3", "float32"),
    ("qwen3", "float16"),
    ("gemma2", "bfloat16/int8"),
)
_QUANTIZED_MODELS = (("qwen3/int8", "bfloat16"), ("gemma2/int4", "bfloat16"))
_FLOAT_CASES = [
    (name, model, dtype)
    for name in internals.FLOAT_INSTRUCTION_SETS
    for model, dtype in _FLOAT_MODELS
    if dtype.startswith("bfloat16") or not internals.INSTRUCTION_SETS[name].dot
]
CASES = _FLOAT_CASES + [(name, *each) for name in internals.INSTRUCTION_SETS for each in _QUANTIZED_MODELS]
ARM_CASES = [case for case in CASES if case[0].startswith("neon")]
# Each is a case, and whether it is emulated on AVX2.
RUNS = [(case, False) for case in CASES] + [(case, True) for case in _FLOAT_CASES if case[0].startswith("avx512")]
ALWAYS_NATIVE = ("avx2", "generic")  # These run on every host with AVX2.
AVX2 = internals.INSTRUCTION_SETS["avx2"].features


def recorded():
    return json.loads(FILE.read_text())


def key(name, model, dtype, emulated):
    native = "" if emulated or name in ALWAYS_NATIVE else ", native"
    return f"version {internals.kernel_version()}, {name}, {model}, {dtype}{native}"


def can_run(name, emulated):
    return internals.host_features() >= set(AVX2 if emulated else internals.INSTRUCTION_SETS[name].features)


def compute(name, model, dtype, parent, emulated):
    low_tiles = "/" in model  # The quantised products' own tests run their full tiles.
    with _emulating(name) if emulated else internals.only_instruction_set(name, low_tiles=low_tiles):
        return _digests(model, dtype, parent)


def compute_on_arm(name, model, dtype, parent, arm):
    with internals.only_instruction_set(name, low_tiles=True):
        return _digests(model, dtype, parent, arm)


def _digests(model, dtype, parent, arm=None):
    model, _, quantization = model.partition("/")
    folder = write_checkpoint(model, parent)
    fingerprint, logits, kv = internals.run_model(folder, quantization, dtype, token_ids(TOKENS), arm)
    return {"fingerprint": fingerprint, "logits": sha256(logits).hexdigest(), "kv": sha256(kv).hexdigest()}


@contextmanager
def _emulating(name):
    """The compiled kernels are cached by their features, so they are never mistaken for the native ones."""
    parse = llvm.parse_assembly
    low_tiles = can_run(name, emulated=False)  # Other tests then run the full tiles, on the real instructions.
    with (
        internals.only_instruction_set(name, low_tiles=low_tiles, features=AVX2),
        mock.patch.object(llvm, "parse_assembly", lambda text: parse(_without_bfloat16(text))),
    ):
        yield


def _without_bfloat16(text):
    """Rewrites LLVM IR so that bfloat16 values are 16-bit integers, and their instructions are functions."""
    if "bfloat" not in text:
        return text
    text = re.sub(r"declare .*dpbf16ps.*", "", text).replace("llvm.x86.avx512bf16.dpbf16ps.512", "dot")
    widths = {16}

    def call_narrow(found):
        widths.add(lanes := int(found["lanes"] or 1))
        return f"call {found['result']} @narrow{lanes}({found['operand']})"

    pattern = r"fptrunc (?P<operand>.*) to (?P<result><(?P<lanes>\d+) x bfloat>|bfloat)"
    text = re.sub(pattern, call_narrow, text).replace("bfloat", "i16")
    return text + _DOT + "".join(map(_narrow, widths))


def _narrow(lanes):
    """VCVTNEPS2BF16 rounds to nearest even, and takes subnormal inputs for zero. No golden holds a NaN."""
    f32, i32, i16, i1 = (f"<{lanes} x {kind}>" if lanes > 1 else kind for kind in ("float", "i32", "i16", "i1"))

    def each(number):
        return f"splat (i32 {number})" if lanes > 1 else number

    return f"""
define internal {f32} @flush{lanes}({f32} %x) {{
  %bits = bitcast {f32} %x to {i32}
  %exponent = and {i32} %bits, {each(0x7F800000)}
  %sign = and {i32} %bits, {each(-(2**31))}
  %subnormal = icmp eq {i32} %exponent, {each(0)}
  %kept = select {i1} %subnormal, {i32} %sign, {i32} %bits
  %result = bitcast {i32} %kept to {f32}
  ret {f32} %result
}}
define internal {i16} @narrow{lanes}({f32} %x) {{
  %flushed = call {f32} @flush{lanes}({f32} %x)
  %bits = bitcast {f32} %flushed to {i32}
  %high = lshr {i32} %bits, {each(16)}
  %odd = and {i32} %high, {each(1)}
  %bias = add {i32} %odd, {each(0x7FFF)}
  %sum = add {i32} %bits, %bias
  %rounded = lshr {i32} %sum, {each(16)}
  %result = trunc {i32} %rounded to {i16}
  ret {i16} %result
}}"""


# VDPBF16PS is two fused multiply-adds, of the odd elements and then of the even ones, with subnormals as zeros.
_DOT = """
define internal <16 x float> @term(<32 x i16> %pairs, <16 x i32> %shift) {
  %words = bitcast <32 x i16> %pairs to <16 x i32>
  %moved = shl <16 x i32> %words, %shift
  %bits = and <16 x i32> %moved, splat (i32 -65536)
  %wide = bitcast <16 x i32> %bits to <16 x float>
  %result = call <16 x float> @flush16(<16 x float> %wide)
  ret <16 x float> %result
}
define internal <16 x float> @add_term(<16 x float> %sum, <32 x i16> %a, <32 x i16> %b, <16 x i32> %shift) {
  %x = call <16 x float> @term(<32 x i16> %a, <16 x i32> %shift)
  %y = call <16 x float> @term(<32 x i16> %b, <16 x i32> %shift)
  %z = call <16 x float> @flush16(<16 x float> %sum)
  %total = call <16 x float> @llvm.fma.v16f32(<16 x float> %x, <16 x float> %y, <16 x float> %z)
  %result = call <16 x float> @flush16(<16 x float> %total)
  ret <16 x float> %result
}
define internal <16 x float> @dot(<16 x float> %sum, <32 x i16> %a, <32 x i16> %b) noinline {
  %odd = call <16 x float> @add_term(<16 x float> %sum, <32 x i16> %a, <32 x i16> %b, <16 x i32> zeroinitializer)
  %both = call <16 x float> @add_term(<16 x float> %odd, <32 x i16> %a, <32 x i16> %b, <16 x i32> splat (i32 16))
  ret <16 x float> %both
}"""
