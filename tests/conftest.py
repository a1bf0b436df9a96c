"""The clusters that the tests share. A test must leave them as it found them: serving, and at rest."""

import os
import signal

import pytest

from tests.support.clusters import TestCluster

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
