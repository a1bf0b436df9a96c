"""Compile a kernel for its arguments, keep the machine code on disk, and load it into the process.

A kernel is `def name(isa, task, **arguments)`. An argument that is a NumPy array arrives as an `Array`; any other
is a constant of the generated code. The result is the C function `int64 f(int64 *addresses, int64 task)`.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from llm_engine.backends.cpu.codegen.arrays import Array
from llm_engine.backends.cpu.codegen.flow import finish
from llm_engine.backends.cpu.codegen.values import EMITTER, I64, POINTER, Emitter, Value
from llm_engine.backends.cpu.host import Instructions
from llm_engine.disk_cache import cached_bytes, source_digest

Kernel = Callable[..., None]
SIGNATURE = ir.FunctionType(I64, [POINTER, I64])
_NativeFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)  # releases the GIL
_LOCK = threading.Lock()
_SOURCES = ("backends/cpu/**/*.py", "layers/**/*.py", "cache/*.py", "spec/formats.py", "parallel/cores.py")
# Taken at import, so that it names the code that is running even if the package is upgraded later.
_SOURCE_DIGEST = source_digest(*_SOURCES)


class ArrayType(NamedTuple):
    """What compiled code fixes about an array: its type, its strides, and all but its first dimension."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "ArrayType":
        strides = tuple(step // array.itemsize for step in array.strides)
        # NumPy gives an empty vector the stride 0, which must not make a kernel of its own.
        return cls(array.dtype.str, (0, *array.shape[1:]), (1,) if array.shape == (0,) else strides)


class Specialisation(NamedTuple):
    """All that the generated code depends on, and so the key of the kernel cache."""

    kernel: Kernel
    isa: Instructions
    arguments: tuple[tuple[str, object], ...]  # each an `ArrayType` or a constant


class Call:
    """A call binds a compiled kernel to the arrays that it works on, which it keeps alive."""

    uses_disk_cache = True

    def __init__(self, kernel: Kernel, isa: Instructions, **arguments: object) -> None:
        self._arrays = [each for each in arguments.values() if isinstance(each, np.ndarray)]
        types = {name: ArrayType.of(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}
        self.specialisation = Specialisation(kernel, isa, tuple(types.items()))
        with _LOCK:
            self.function_address = _load(self.specialisation, self.uses_disk_cache)
        self._addresses = (ctypes.c_int64 * len(self._arrays))(*(array.ctypes.data for array in self._arrays))
        self.arguments_address = ctypes.addressof(self._addresses)
        self._function = _NativeFunction(self.function_address)

    def __call__(self, task: int = 0) -> int:
        return self._function(self.arguments_address, task)


class UncachedCall(Call):
    """Its kernel is compiled once in each process, and leaves nothing in the disk cache."""

    uses_disk_cache = False


def compile_object(special: Specialisation, symbol: str, triple: str) -> bytes:
    """Return the kernel as an object file for the processor that `triple` names."""
    module, machine = optimise(special, symbol, triple)
    return machine.emit_object(module)


def optimise(special: Specialisation, symbol: str, triple: str) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """Return the kernel's optimised code, and the target that can turn it into an object file or assembly text."""
    machine = _target_machine(triple, special.isa.features)
    module = llvm.parse_assembly(str(_emit(special, symbol)))
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # kernels do their own
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


def _emit(special: Specialisation, symbol: str) -> ir.Module:
    """Run the kernel's Python function, and return the LLVM IR that it emits."""
    function = ir.Function(ir.Module(), SIGNATURE, symbol)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    token = EMITTER.set(Emitter(builder, special.isa))
    try:
        addresses = Array(function.args[0], np.dtype(np.int64))
        arguments = dict(special.arguments)
        arrays = [(name, kind) for name, kind in special.arguments if isinstance(kind, ArrayType)]
        for place, (name, kind) in enumerate(arrays):
            pointer = builder.load(addresses[place].pointer, typ=POINTER)
            arguments[name] = Array(pointer, np.dtype(kind.dtype), kind.shape, kind.strides)
        special.kernel(special.isa, Value(function.args[1]), **arguments)
        if not builder.block.is_terminated:
            finish(0)
    finally:
        EMITTER.reset(token)
    return function.module


@cache
def _load(special: Specialisation, uses_disk_cache: bool) -> int:
    """Return the address of the kernel's machine code, which is compiled unless the disk cache has it."""
    triple, name = llvm.get_process_triple(), special.kernel.__name__
    identity = (_SOURCE_DIGEST, llvmlite.__version__, triple, special.isa, special.arguments)
    symbol = f"{name}_{sha256(repr(identity).encode()).hexdigest()[:32]}"

    def make() -> bytes:
        return compile_object(special, symbol, triple)

    code = cached_bytes(f"kernels/{symbol}", lambda: [make()]) if uses_disk_cache else make()
    _linker().add_object_file(llvm.ObjectFileRef.from_data(bytes(code)))
    _linker().finalize_object()
    return _linker().get_function_address(symbol)


@cache
def _linker() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(llvm.get_process_triple(), ()))


def _target_machine(triple: str, features: tuple[str, ...]) -> llvm.TargetMachine:
    """Return a target with only the named features, so that the code is the same on every host that has them."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_triple(triple).create_target_machine(features=flags, opt=2, jit=True)
