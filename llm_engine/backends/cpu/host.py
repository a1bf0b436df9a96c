"""List the instruction sets that the kernels are written for, and choose among them."""

import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from llm_engine.backends.cpu.arm import arm_features, has_apple_cores
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DType

KERNEL_VERSION = 2
"""Raise this whenever a change to the kernels changes any bit of a result: it is part of every KV key."""


class TileShape(NamedTuple):
    """A product keeps a tile of this many sums in registers, which they nearly fill."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Instructions:
    name: str
    features: tuple[str, ...]  # what the processor must have, by LLVM's names
    lanes: int  # float32 values in a vector register
    tile: TileShape
    dot: bool = False  # products take bfloat16 pairs; otherwise they widen to float32

    @property
    def arithmetic(self) -> str:
        return f"cpu/{self.name}/{KERNEL_VERSION}"

    @property
    def panel(self) -> int:
        """A tile of a linear layer has this many outputs."""
        return self.lanes * self.tile.vectors

    @property
    def integer_tile_rows(self) -> int:
        """A tile of quantised weights has this many rows, as it holds an integer and a float for each sum."""
        return min(self.tile.rows, 6 if self.lanes == 16 else 4 if "i8mm" in self.features else 5)

    @property
    def operand_dtype(self) -> DType:
        """Activations enter a product in this type."""
        return "bfloat16" if self.dot else "float32"


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
VARIANTS = (  # fastest first, but see `host_arithmetic`
    Instructions("avx512-bf16", (*_AVX512, "avx512bf16"), 16, TileShape(12, 2), dot=True),
    Instructions("avx512", _AVX512, 16, TileShape(12, 2)),
    Instructions("avx2", _AVX2, 8, TileShape(5, 2)),
    Instructions("neon-bf16", ("neon", "bf16"), 4, TileShape(5, 4), dot=True),
    Instructions("neon", ("neon",), 4, TileShape(5, 4)),
    Instructions("generic", (), 4, TileShape(4, 2)),
)


_ARM_INTEGER_DOTS: dict[str, tuple[str, ...]] = {"i8mm": ("dotprod", "i8mm"), "dot": ("dotprod",)}
# By variant, fastest first: the suffix of its name, and the features, for a dot product of bytes.
_INTEGER_DOTS: dict[str, dict[str, tuple[str, ...]]] = {
    "avx512-bf16": {"vnni": ("avx512vnni",)},
    "avx512": {"vnni": ("avx512vnni",)},
    "avx2": {"vnni": ("avxvnni",)},
    "neon-bf16": _ARM_INTEGER_DOTS,
    "neon": _ARM_INTEGER_DOTS,
}


def quantized_variants() -> list[Instructions]:
    """List the choices for a quantised model, fastest first: each variant with its dot products, and then without."""
    variants = []
    for variant in VARIANTS:
        for suffix, features in _INTEGER_DOTS.get(variant.name, {}).items():
            variants.append(replace(variant, name=f"{variant.name}-{suffix}", features=(*variant.features, *features)))
        variants.append(variant)
    return variants


@cache
def host_features() -> frozenset[str]:
    """Return the features of this host's processor, by LLVM's names."""
    import llvmlite.binding as llvm  # the router imports this module but never compiles

    features = arm_features() if platform.machine() in ("arm64", "aarch64") else set()
    with suppress(RuntimeError):  # LLVM cannot list the features of every Arm host
        features |= {name for name, present in llvm.get_host_cpu_features().items() if present}
    return frozenset(features)


def is_intel() -> bool:
    """Tell whether this host has an Intel processor with AVX2."""
    features = host_features()
    return "avx2" in features and "sse4a" not in features  # only AMD has SSE4a


def is_apple() -> bool:
    """Tell whether this host has one of Apple's Arm processors."""
    return "neon" in host_features() and has_apple_cores()


def memory_streams() -> int:
    """Return how many pages of weights a thread should fetch side by side. It changes no result.

    An Intel core's prefetcher runs only a little way ahead in each page, so one page at a time leaves memory idle.
    """
    return 8 if is_intel() else 1


def host_arithmetic(
    dtype: DType, weight_dtype: DType = "bfloat16", quantized: bool = False, instruction_set: str | None = None
) -> str:
    """Name the fastest instructions that this host has for an engine of `dtype`, within any `instruction_set`."""
    features = host_features() if instruction_set is None else _features_of(instruction_set)
    all_bfloat16 = dtype == weight_dtype == "bfloat16"
    variants = quantized_variants() if quantized else VARIANTS
    usable = [each for each in variants if features >= set(each.features) and (all_bfloat16 or not each.dot)]
    if instruction_set is None and is_intel():  # Its products of bfloat16 pairs are slower than those of float32.
        usable.sort(key=lambda each: each.dot)
    if instruction_set is None and is_apple():  # So are Apple's, and its `smmla` is no faster than its `sdot`.
        usable.sort(key=lambda each: (each.dot, "i8mm" in each.features))
    return usable[0].arithmetic


def host_instruction_sets() -> list[str]:
    """List the instruction sets that this host can run, those that need the most first."""
    return [each.name for each in quantized_variants() if host_features() >= set(each.features)]


def _features_of(instruction_set: str) -> frozenset[str]:
    if instruction_set not in (usable := host_instruction_sets()):
        raise StartError(f"the processor lacks --instruction-set {instruction_set}; it has {', '.join(usable)}")
    return next(frozenset(each.features) for each in quantized_variants() if each.name == instruction_set)


def instructions_for(arithmetic: str) -> Instructions:
    """Return the variant that a config names."""
    for variant in quantized_variants():
        if variant.arithmetic == arithmetic and host_features() >= set(variant.features):
            return variant
    raise StartError(f"this host cannot run the kernels {arithmetic}; use one processor type and version throughout")
