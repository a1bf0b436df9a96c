"""The two tiers of tests, and the shared clusters, which a test must leave as it found them: serving, and at rest."""

import os
import signal
from pathlib import Path

import pytest

from llm_engine.planning.machine import has_gpu_driver
from tests.support.clusters import TestCluster

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported, which torch may do at any time.
os.environ.setdefault("TRITON_INTERPRET", "0" if has_gpu_driver() else "1")

NO_RAY = Path(__file__).parent / "support" / "no_ray"


@pytest.hookimpl(tryfirst=True)  # The marks must be in place before `-m` reads them.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"cluster", "tiny_cluster"} & set(item.fixturenames):
            item.add_marker("cluster")
    if config.getoption("quick"):
        left_out = {item for item in items if item.get_closest_marker("cluster") or item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ray only ever starts in a child process. This is a hook so that it also covers fixtures of a wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cluster"):
            patch.setenv("PYTHONPATH", str(NO_RAY), prepend=os.pathsep)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_developers_clusters(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CLUSTERCTL_") and name != "CLUSTERCTL_CACHE"]:
            patch.delenv(name)
        patch.setenv("CLUSTERCTL_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """SmolLM2-135M-Instruct in its default dtype, with every prompt handed over through the default store."""
    with TestCluster(tmp_path_factory.mktemp("cluster"), disaggregate="always") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_cluster(tmp_path_factory):
    """The same, with `tiny_checkpoint()` in float32."""
    from tests.support.checkpoints import tiny_checkpoint

    home = tmp_path_factory.mktemp("tiny-cluster")
    with TestCluster(home, model=tiny_checkpoint(), dtype="float32", disaggregate="always") as running:
        yield running
