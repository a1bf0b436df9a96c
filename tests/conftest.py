"""The two tiers of tests, their order, and the shared clusters.

A test must leave a shared cluster as it found it: serving, and at rest.
"""

import gc
import os
import signal
from pathlib import Path

import pytest

from llm_engine.backends.cpu import host
from llm_engine.planning.machine import has_gpu_driver
from tests.support.clusters import TestCluster
from tests.support.tiles import with_low_tiles

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported, which torch may do at any time.
os.environ.setdefault("TRITON_INTERPRET", "0" if has_gpu_driver() else "1")

# An idle thread of torch or NumPy would spin, on a core that another test's process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Torch then takes far fewer page faults for a large tensor.

# Importing torch and Transformers makes a million lasting objects, which frequent collections would visit in vain.
gc.set_threshold(20_000)

NO_RAY = Path(__file__).parent / "support" / "no_ray"
SHARED_CLUSTERS = {"cluster", "tiny_cluster"}
CLUSTERS_TO_STOP = pytest.StashKey[list]()


def pytest_configure(config):
    config.addinivalue_line("markers", "full_tiles: compiles the kernels that users get, not those with low tiles")


@pytest.hookimpl(tryfirst=True)  # The marks must be in place before `-m` reads them.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if SHARED_CLUSTERS & set(item.fixturenames):
            item.add_marker("cluster")
    if config.getoption("quick"):
        left_out = {item for item in items if item.get_closest_marker("cluster") or item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    if hasattr(config, "workerinput"):
        _group_for_xdist(items)


def _group_for_xdist(items):
    """Keep each file's tests in one process, and the shared clusters' too. The slow groups go first.

    The short groups at the end let all the processes finish together.
    """
    groups = {}
    for item in items:
        name = "shared-clusters" if SHARED_CLUSTERS & set(item.fixturenames) else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(name))
        groups.setdefault(name, []).append(item)

    slowest_first = sorted(groups.values(), key=lambda group: max(map(_slowness, group)), reverse=True)
    items[:] = [item for group in slowest_first for item in group]


def _slowness(item):
    if item.get_closest_marker("cluster"):
        return 2
    return 1 if item.get_closest_marker("slow") or "seeds" in item.fixturenames else 0


def pytest_collection_finish():
    gc.freeze()  # No collection need visit what the imports made.


def pytest_unconfigure():
    gc.unfreeze()  # Triton would otherwise report its frozen objects as leaks at exit.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Apply the test's markers. This is a hook so that it also covers fixtures of a wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cluster"):  # Ray only ever starts in a child process.
            patch.setenv("PYTHONPATH", str(NO_RAY), prepend=os.pathsep)
        if not item.get_closest_marker("full_tiles"):  # A child process always has full tiles.
            patch.setattr(host, "VARIANTS", tuple(map(with_low_tiles, host.VARIANTS)))
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    try:
        return (yield)
    finally:
        for running in item.stash.get(CLUSTERS_TO_STOP, []):
            running.stop()


def _stop_after_last_use(request, running):
    """An idle cluster would take memory and processor time from all the later tests."""
    users = [item for item in request.session.items if request.fixturename in item.fixturenames]
    users[-1].stash.setdefault(CLUSTERS_TO_STOP, []).append(running)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_developers_clusters(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CLUSTERCTL_") and name != "CLUSTERCTL_CACHE"]:
            patch.delenv(name)
        patch.setenv("CLUSTERCTL_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    """SmolLM2-135M-Instruct in its default dtype, with every prompt handed over through the default store."""
    with TestCluster(tmp_path_factory.mktemp("cluster"), disaggregate="always") as running:
        _stop_after_last_use(request, running)
        yield running


@pytest.fixture(scope="session")
def tiny_cluster(request, tmp_path_factory):
    """The same, with `tiny_checkpoint()` in float32, and a metrics port."""
    from tests.support.checkpoints import tiny_checkpoint

    home = tmp_path_factory.mktemp("tiny-cluster")
    with TestCluster(home, model=tiny_checkpoint(), dtype="float32", disaggregate="always", metrics_port=0) as running:
        _stop_after_last_use(request, running)
        yield running
