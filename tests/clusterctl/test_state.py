import json
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from clusterctl import UsageError
from clusterctl.commands.down import down
from clusterctl.launch.processes import ProcessId
from clusterctl.launch.state import ClusterState, Serving, StateFolder, locate


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_HOME", str(tmp_path))
    folder = StateFolder("default")
    folder.path.mkdir()
    return folder


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"\n")
        process.stdout.readline()
        yield process


@pytest.mark.parametrize("difference", [{"started_s": 0.5}, {"command": "python -m clusterctl.launch.reaper default"}])
def test_down_spares_a_process_that_has_the_reapers_pid_now(folder, bystander, tmp_path, difference):
    (tmp_path / "run").mkdir()
    reaper = replace(ProcessId.of(psutil.Process(bystander.pid)), **difference)
    folder.write(ClusterState(reaper, str(tmp_path / "run"), 1))
    down()
    assert bystander.poll() is None
    assert folder.read() is None and not (tmp_path / "run").exists()


def test_a_cluster_is_found_once_it_serves(folder, bystander):
    state = ClusterState(ProcessId.of(psutil.Process(bystander.pid)), "", 1)
    folder.write(state)
    with pytest.raises(UsageError, match="still starting"):
        locate()
    folder.admin_key_file.write_text("the key")
    folder.write(replace(state, serving=Serving("127.0.0.1:1", "http://127.0.0.1:2", "", None)))
    assert (locate().grpc, locate().admin_key) == ("127.0.0.1:1", "the key")
    assert "the key" not in repr(locate())
    assert locate(address="127.0.0.1:3").admin_key is None  # the local key is never sent elsewhere


@pytest.mark.parametrize(("content", "said"), [(json.dumps({"version": 2}), "another version"), ("{", "cannot read")])
def test_a_state_file_that_is_not_understood_is_refused(folder, content, said):
    (folder.path / "state.json").write_text(content)
    with pytest.raises(UsageError, match=said):
        locate()


def test_the_commands_and_cluster_import_nothing_slow_or_shadowable():
    program = "import sys, clusterctl.__main__; from clusterctl import Cluster; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "clusterctl.launch.launcher" in imported
    assert not {"router", "cluster", "ray", "torch", "numpy", "grpc", "pydantic"} & set(imported)
