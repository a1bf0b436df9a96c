"""Under qemu: the choice of the instruction set, and those of the kernels' own tests that need no torch."""

from contextlib import closing

import pytest

from llm_engine.backends.cpu import host
from tests.support.arm import EmulatedArm

pytestmark = [pytest.mark.slow, pytest.mark.full_tiles]
KERNEL_TESTS = "tests/llm_engine/kernels"
# These only read assembly text, which is the same on any host.
ONLY_COMPILE = "test_other_processors_get or test_the_team_compiles or test_arm_narrows"
# One needs torch, and the other patches the code generator, which runs in another process.
NOT_EMULATED = "test_a_small_model_takes_only or test_a_kernels_overhead_for_each_thread"


def run_pytest(arm, *arguments):
    """The conftest files and the plugins need packages that the emulated Python lacks."""
    options = ["--noconftest", "-p", "no:cacheprovider", "-o", "addopts=--import-mode=importlib", "--disable-warnings"]
    return arm.call(pytest.main, [*options, "--quiet", *arguments])


@pytest.mark.parametrize(
    ("cpu", "features", "for_floats", "for_quantized"),
    [
        ("cortex-a72", {"neon"}, "neon", "neon"),
        ("neoverse-n1", {"neon", "dotprod"}, "neon", "neon-dot"),
        ("max", {"neon", "dotprod", "i8mm", "bf16"}, "neon-bf16", "neon-bf16-i8mm"),
    ],
)
def test_each_processor_takes_the_best_instructions_that_it_has(cpu, features, for_floats, for_quantized):
    with closing(EmulatedArm(cpu)) as arm:
        assert arm.call(host.host_features) & {"neon", "dotprod", "i8mm", "bf16"} == features
        chosen = [arm.call(host.host_arithmetic, "bfloat16", "bfloat16", quantized) for quantized in (False, True)]
    assert [each.split("/")[1] for each in chosen] == [for_floats, for_quantized]


@pytest.mark.parametrize("file", ["numbers", "quantized", "routing", "strands", "threads"])
def test_the_kernels_own_tests_pass(arm, file):
    chosen = f"not ({ONLY_COMPILE} or {NOT_EMULATED})"
    assert run_pytest(arm, f"{KERNEL_TESTS}/test_{file}.py", "-k", chosen) == pytest.ExitCode.OK


def test_llvm_on_the_oldest_processor_compiles_kernels_that_are_right(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    one_product = f"{KERNEL_TESTS}/test_quantized.py", "-k", "test_a_product_is_right and neon-Q4_0"
    with closing(EmulatedArm("cortex-a72", cross_compiles=False)) as arm:
        assert run_pytest(arm, *one_product) == pytest.ExitCode.OK
    assert any((tmp_path / "kernels").iterdir())
