"""No bit of the logits or the KV changes unless KERNEL_VERSION does, since stored KV is reused by that number."""

import pytest

from tests.release import goldens

RECORD = "run `python -m tests.release.record --goldens`"
# Each run compiles all its kernels, so the quick tests have only two.
QUICK = [(("avx2", "gemma2", "bfloat16"), False), (("avx512-bf16", "qwen3", "bfloat16"), True)]
RUNS = [
    pytest.param(
        *case,
        emulated,
        id="-".join([*case, "emulated" if emulated else "native"]),
        marks=() if (case, emulated) in QUICK else pytest.mark.slow,
    )
    for case, emulated in goldens.RUNS
    if goldens.can_run(case[0], emulated) or case not in goldens.ARM_CASES  # tests/arm runs those under qemu.
]


@pytest.mark.parametrize(("name", "model", "dtype", "emulated"), RUNS)
def test_each_instruction_set_gives_the_bits_that_were_recorded_on_it(checkpoints, name, model, dtype, emulated):
    if not goldens.can_run(name, emulated):
        pytest.skip(f"this host lacks {'AVX2, on which the emulation runs' if emulated else name}")
    golden = goldens.recorded().get(goldens.key(name, model, dtype, emulated))
    if not golden and not emulated and name not in goldens.ALWAYS_NATIVE:
        pytest.skip(f"not checked: no golden was recorded on real {name}; to add one, {RECORD} on this host")
    assert golden, RECORD
    computed = goldens.compute(name, model, dtype, checkpoints, emulated)
    assert computed == golden, f"if the change is meant, raise KERNEL_VERSION and {RECORD}"
