import pytest

from llm_engine.parallel.cores import usable_cores

MAX_PROCESSES = 6  # Each may hold a cluster and some GiB of models.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the tests that are marked `cluster` or `slow`.")
    parser.addoption("--seeds", help="Run these seeds of the simulation: a count, or FIRST:END. The default is 300.")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since a test of a cluster or a store spends much of its time waiting."""
    return min(usable_cores() + 1, MAX_PROCESSES)
