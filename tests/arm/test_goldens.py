"""Under qemu, no bit of the logits or the KV changes unless KERNEL_VERSION does."""

import pytest

from tests.release import goldens

pytestmark = pytest.mark.slow
RECORD = "run `python -m tests.release.record --goldens`"


@pytest.mark.parametrize("case", goldens.ARM_CASES, ids="-".join)
def test_each_instruction_set_gives_the_bits_that_were_recorded_on_it(arm, tmp_path, case):
    golden = goldens.recorded().get(goldens.key(*case, emulated=True))
    assert golden, RECORD
    computed = goldens.compute_on_arm(*case, tmp_path, arm)
    assert computed == golden, f"if the change is meant, raise KERNEL_VERSION and {RECORD}"


def test_generic_gives_the_bits_that_it_gives_on_x86(arm, tmp_path):
    case = "generic", "gemma2", "bfloat16"
    assert goldens.compute_on_arm(*case, tmp_path, arm) == goldens.recorded()[goldens.key(*case, emulated=False)]
