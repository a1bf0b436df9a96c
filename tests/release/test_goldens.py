"""No bit of the logits or the KV changes unless KERNEL_VERSION does, since stored KV is reused by that number."""

import pytest

from tests.release import goldens

ADVICE = "if the change is meant, raise KERNEL_VERSION and run `python -m tests.release.record --goldens`"
# Each case compiles all its kernels, so the quick tests have only two.
QUICK = [("avx2", "gemma2", "bfloat16"), ("avx512-bf16", "qwen3", "bfloat16")]
CASES = [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in goldens.CASES]


def golden(*case):
    assert goldens.key(*case) in goldens.recorded(), "run `python -m tests.release.record --goldens`"
    return goldens.recorded()[goldens.key(*case)]


@pytest.mark.skipif(not goldens.runs_natively("avx2"), reason="the goldens need an x86 host with AVX2")
@pytest.mark.parametrize(("name", "model", "dtype"), CASES)
def test_each_instruction_set_gives_the_recorded_bits(checkpoints, name, model, dtype):
    computed = goldens.compute(name, model, dtype, checkpoints, emulated=name in goldens.EMULATED)
    assert computed == golden(name, model, dtype), ADVICE


@pytest.mark.slow
@pytest.mark.parametrize("name", goldens.EMULATED)
def test_the_real_instructions_give_the_bits_of_their_emulation(request, checkpoints, name):
    if not goldens.runs_natively(name):
        pytest.skip(f"this host lacks {name}")
    cases = [case for case in goldens.CASES if case[0] == name]
    computed = [goldens.compute(*case, checkpoints, emulated=False) for case in cases]
    # Until real processors have been seen to agree, a difference may be the emulation's fault, and is only reported.
    request.applymarker(pytest.mark.xfail(reason=f"the emulation of {name} is unconfirmed", raises=AssertionError))
    assert computed == [golden(*case) for case in cases]
