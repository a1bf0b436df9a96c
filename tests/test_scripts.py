"""The scripts install what they need and no more, the tests are shared out well, and the quick ones start no Ray."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import FREE_PORT_FLAGS, run_cli

ROOT = Path(__file__).parents[1]
TESTS_THAT_NAME_THEIR_PROCESS = """
import pytest

@pytest.fixture
def cluster():
    return "shared"

@pytest.mark.parametrize("number", range(4))
def test_alone(request, worker_id, number):
    (request.path.parent / f"{request.path.stem} {worker_id}.ran").touch()

@pytest.mark.parametrize("number", range(4))
def test_on_the_cluster(request, worker_id, cluster, number):
    (request.path.parent / f"{cluster} {worker_id}.ran").touch()
"""


def test_up_installs_for_serving_test_adds_the_tools_and_neither_installs_twice(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name in ("python", "valkey-server", "grpcurl"):
        (programs / name).write_text('#!/bin/sh\necho "$@"\n')
        (programs / name).chmod(0o755)

    def installed_by(script):
        env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            [tmp_path / "scripts" / script, "--quick"], env=env, capture_output=True, text=True, check=True
        )
        return [line.split()[-1] for line in done.stderr.splitlines() if line.startswith("-m pip install")]

    assert [installed_by(script) for script in ("up", "up", "test", "up", "test")] == [["."], [], [".[dev]"], [], []]
    (tmp_path / "constraints.txt").write_text("numpy==2\n")
    assert [installed_by(script) for script in ("up", "test")] == [["."], [".[dev]"]]


def test_only_a_run_that_reaches_the_clients_tests_installs_them_and_only_once(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt", "tests/clients/requirements.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name in ("python", "valkey-server", "grpcurl"):
        (programs / name).write_text('#!/bin/sh\necho "$@"\n[ "$2" != venv ] || install -D "$0" "$4/bin/python"\n')
        (programs / name).chmod(0o755)

    def installs_clients(*arguments):
        env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run([tmp_path / "scripts/test", *arguments], env=env, capture_output=True, check=True)
        return b"requirements.txt" in done.stderr

    runs = [["--quick"], ["tests/router"], [], ["tests/clients"]]
    assert [installs_clients(*arguments) for arguments in runs] == [False, False, True, False]


def test_each_file_and_all_users_of_the_shared_clusters_stay_in_one_process(tmp_path):
    for name in ("test_a", "test_b"):
        (tmp_path / f"{name}.py").write_text(TESTS_THAT_NAME_THEIR_PROCESS)
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "conftest", "-p", "tests.conftest"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([*command, "-n", "2", "--dist=loadgroup"], cwd=tmp_path, env=env, check=True)
    groups, processes = zip(*sorted(path.stem.split() for path in tmp_path.glob("*.ran")), strict=True)
    assert groups == ("shared", "test_a", "test_b")
    assert set(processes) == {"gw0", "gw1"}


def test_a_test_without_the_cluster_marker_cannot_start_ray():
    done = run_cli("up", "--detach", "--model", tiny_checkpoint(), *FREE_PORT_FLAGS, check=False)
    assert done.returncode and "mark it with @pytest.mark.cluster" in done.stderr
