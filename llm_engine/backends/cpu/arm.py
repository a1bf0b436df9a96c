"""Ask the operating system about a 64-bit Arm processor, of whose features LLVM lists only some."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Both are by LLVM's names. The bits are those of Linux's asm/hwcap.h.
_LINUX_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}
_MACOS_NAMES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}


def arm_features() -> set[str]:
    """Return those features of this Arm host that the kernels use."""
    if sys.platform == "darwin":
        return {"neon"} | {feature for feature, name in _MACOS_NAMES.items() if _sysctl(f"hw.optional.arm.{name}")}
    return {"neon"} | {feature for feature, (entry, bit) in _LINUX_BITS.items() if _getauxval(entry) & (1 << bit)}


def has_apple_cores() -> bool:
    """Tell whether Apple made this Arm host's cores, as in a Linux container on a Mac too."""
    with suppress(OSError):
        return "CPU implementer\t: 0x61" in Path("/proc/cpuinfo").read_text()
    return sys.platform == "darwin"


def _getauxval(entry: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return getauxval(entry)


def _sysctl(name: str) -> int:
    """Return an integer setting of macOS, or 0 if this version lacks it."""
    value = ctypes.c_int(0)
    size_bytes = ctypes.c_size_t(ctypes.sizeof(value))
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size_bytes), None, ctypes.c_size_t())
    return value.value
