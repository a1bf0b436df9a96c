"""The scripts install what they need and no more, and the quick tests cannot start Ray."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.clusters import FREE_PORT_FLAGS, run_cli

ROOT = Path(__file__).parents[1]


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
        done = subprocess.run([tmp_path / "scripts" / script], env=env, capture_output=True, text=True, check=True)
        return [line.split()[-1] for line in done.stderr.splitlines() if line.startswith("-m pip install")]

    assert [installed_by(script) for script in ("up", "up", "test", "up", "test")] == [["."], [], [".[dev]"], [], []]
    (tmp_path / "constraints.txt").write_text("numpy==2\n")
    assert [installed_by(script) for script in ("up", "test")] == [["."], [".[dev]"]]


def test_a_test_without_the_cluster_marker_cannot_start_ray(tmp_path):
    done = run_cli("up", "--detach", "--model", tmp_path, *FREE_PORT_FLAGS, check=False)
    assert done.returncode and "mark it with @pytest.mark.cluster" in done.stderr
