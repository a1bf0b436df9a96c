"""The scripts install what they need and no more, the tests are shared out well, and the quick ones start no Ray."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
PROGRAM_THAT_ECHOES = """#!/bin/sh
echo "${0##*/} $*"
[ "$2" != venv ] || install -D "$0" "$4/bin/python"
[ "${0##*/}" != "$FAILING" ]
"""


@pytest.fixture
def run_script(tmp_path):
    """Runs a script in a copy of the checkout, in which every program only prints its command line."""
    for name in ("scripts", ".ci"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "constraints.txt", "tests/clients/requirements.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    tools = "valkey-server", "grpcurl", "promtool", "ip", "strace", "haproxy", "apt-get", "dpkg-deb", "tar"
    for name in ("python", "ruff", "lint-imports", "mypy", *tools):
        (programs / name).write_text(PROGRAM_THAT_ECHOES)
        (programs / name).chmod(0o755)

    def run(script, *arguments, failing=""):
        env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "FAILING": failing}
        done = subprocess.run([tmp_path / script, *arguments], env=env, capture_output=True, text=True)
        assert bool(done.returncode) == bool(failing), done.stderr
        return done

    return run


def installs(done):
    return [line.split()[-1] for line in done.stderr.splitlines() if line.startswith("python -m pip install")]


def test_up_installs_for_serving_test_adds_the_tools_and_neither_installs_twice(run_script, tmp_path):
    def installed_by(script):
        return installs(run_script(f"scripts/{script}", "--quick"))

    assert [installed_by(script) for script in ("up", "up", "test", "up", "test")] == [["."], [], [".[dev]"], [], []]
    (tmp_path / "constraints.txt").write_text("numpy==2\n")
    assert [installed_by(script) for script in ("up", "test")] == [["."], [".[dev]"]]


def test_only_a_run_that_reaches_the_clients_tests_installs_them_and_only_once(run_script):
    runs = [["--quick"], ["tests/router"], [], ["tests/clients"]]
    installed = ["requirements.txt" in run_script("scripts/test", *arguments).stderr for arguments in runs]
    assert installed == [False, False, True, False]


def test_only_a_run_that_reaches_the_tests_of_arm_unpacks_the_emulator_and_only_once(run_script):
    runs = [["--quick"], ["tests/clients"], ["tests/arm"], []]
    unpacked = ["download qemu-user-static" in run_script("scripts/test", *arguments).stderr for arguments in runs]
    assert unpacked == [False, False, True, False]


def test_ci_fails_without_the_emulator(run_script):
    assert "CI needs qemu" in run_script(".ci/run", failing="apt-get").stderr


def test_the_whole_suite_runs_in_several_processes_and_a_part_in_one(run_script):
    for arguments, processes in [([], "auto"), (["--quick"], "auto"), (["tests/"], "auto"), (["tests/router"], "0")]:
        assert f"-m pytest -n {processes} " in run_script("scripts/test", *arguments).stdout


def test_ci_installs_everything_once_and_runs_the_tests_unless_a_linter_fails(run_script):
    done = run_script(".ci/run")
    assert sorted(Path(each).name for each in installs(done)) == [".[dev]", "requirements.txt", "xxhash"]
    *linters, tests = (line.strip() for line in done.stdout.splitlines() if "import pip" not in line)
    assert linters == ["ruff check", "ruff format --check", "lint-imports", "mypy"]
    assert tests.startswith("python -m pytest -n auto ")
    for linter in ("ruff", "lint-imports", "mypy"):
        assert "pytest" not in run_script(".ci/run", failing=linter).stdout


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
