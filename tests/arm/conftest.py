import os
from contextlib import closing

import pytest

from tests.support.arm import EmulatedArm, has_arm


@pytest.fixture(scope="module", autouse=True)
def _needs_the_emulator():
    if not has_arm():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("qemu is missing; `scripts/test tests/arm` unpacks it")


@pytest.fixture(scope="module")
def arm():
    """An emulated processor that has every one of Arm's instruction sets."""
    with closing(EmulatedArm()) as emulated:
        yield emulated
