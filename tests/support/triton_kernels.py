"""These helpers run Triton kernels on a GPU or in Triton's interpreter, and compile them for GPUs that are not here.

Triton chooses between interpreting and compiling when it is imported, so `tests/conftest.py` chooses for the whole run.
The interpreter truncates where a GPU rounds to bfloat16, and cannot multiply bfloat16 matrices; give it float16.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import pytest

triton = pytest.importorskip("triton")

INTERPRETED = triton.knobs.runtime.interpret
IN_INTERPRETER = [pytest.mark.slow, pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")]
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(INTERPRETED, reason="needs a CUDA device")]
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=IN_INTERPRETER), pytest.param("cuda", marks=ON_GPU)]
)
_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # The smallest GPUs that run sm_80 code have 99 KiB for a block.

if INTERPRETED and triton.__version__.startswith("3.6."):
    # This interpreter makes a loop's bound with int() of an array of one element, which NumPy 2.4 refuses.
    from triton.runtime import interpreter

    def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = _patch_tensor


@contextmanager
def recorded_launches(run=True):
    """Yield a list that gets a record of each kernel launch. With `run=False`, the kernels themselves are skipped."""
    launches, interface = [], triton.runtime.KernelInterface
    launcher = interface.__getitem__

    def recording_launcher(kernel, grid):
        def launch(*positional, **named):
            launches.append(_describe(kernel, dict(zip(kernel.arg_names, positional, strict=False)) | named))
            return launcher(kernel, grid)(*positional, **named) if run else None

        return launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interface, "__getitem__", recording_launcher)
        yield launches


def compile_ahead_of_time(launches):
    """Compile each recorded launch for sm_80 and sm_90 in another process, and return the names of the kernels."""
    distinct = list({json.dumps(launch): launch for launch in launches}.values())
    result = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(distinct),
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return set(result.stdout.split())


def _describe(kernel, arguments):
    """Keep what the compiler is told of a launch. Constants must be numbers, strings or None."""
    types, constants, aligned = {}, {}, []
    for index, name in enumerate(kernel.arg_names):
        value = arguments.pop(name)
        if value is None or "constexpr" in str(kernel.fn.__annotations__.get(name)):
            types[name], constants[name] = "constexpr", value
            continue
        types[name] = triton.runtime.jit.mangle_type(value)
        if hasattr(value, "data_ptr") or (type(value) is int and value % 16 == 0):
            aligned.append(index)
    path = f"{kernel.fn.__module__}:{kernel.fn.__name__}"
    return {"kernel": path, "types": types, "constants": constants, "aligned": aligned, "options": arguments}


def _compile(kernel, types, constants, aligned, options):
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
    for capability, most_shared in _SHARED_BYTES.items():
        source = triton.compiler.ASTSource(resolve_name(kernel), types, constants, attributes)
        compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= most_shared, f"{kernel} takes {compiled.metadata.shared} B of shared memory"
    return compiled.name


if __name__ == "__main__":
    print(*(_compile(**launch) for launch in json.load(sys.stdin)))
