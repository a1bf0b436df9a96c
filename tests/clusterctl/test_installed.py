"""The package works as users get it: built, installed elsewhere, and run from a folder of their own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from router.frontend.http.console.files import static_files
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import FREE_PORT_FLAGS, working_in

pytestmark = pytest.mark.cluster
ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_source(folder):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def a_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next((source / "dist").glob("*.whl"))


def a_git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "as_module"), [(a_wheel, False), (a_git_url, True)])
def test_an_installed_copy_serves_from_a_folder_with_a_router_and_a_cluster_module(tmp_path, package, as_module):
    # It borrows this environment's dependencies. A folder named in a .pth file does not have its own .pth
    # files read, so the checkout stays out of reach.
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = prefix / "bin" / "python"
    only_it = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"
    run(python, "-m", "pip", "install", *only_it, package(copy_of_the_source(tmp_path / "source")), cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    assert {path.parent.name for path in packages.glob("*/py.typed")} >= {"clusterctl", "kv_store"}
    assert {path.name for path in packages.glob("router/**/console/static/*")} == static_files().keys()

    mine = tmp_path / "mine"
    shutil.copytree(tiny_checkpoint(), mine / "model")
    for name in ("router.py", "cluster.py"):
        (mine / name).write_text("raise SystemExit('the user\\'s module was imported')")
    (mine / "cluster.yaml").write_text("model: ./model\ndisaggregate: always\n")
    env = os.environ | {"CLUSTERCTL_HOME": "state", "PYTHONPATH": ""}
    where = run(python, "-P", "-c", "import router, clusterctl_api; print(router.__file__)", cwd=mine, env=env)
    assert Path(where).is_relative_to(packages)

    def clusterctl(*arguments):
        program = [python, "-m", "clusterctl"] if as_module else [prefix / "bin" / "clusterctl"]
        return run(*program, *arguments, "--name", "mine", cwd=mine, env=env)

    try:
        welcome = clusterctl("up", "--detach", "--config", "cluster.yaml", *FREE_PORT_FLAGS)
        assert f"{prefix}/bin/clusterctl generate --name mine" in welcome  # it is not on PATH
        reply = json.loads(clusterctl("generate", "hello", "--max-tokens", "4", "--temperature", "0", "--json"))
        assert reply["route"]["transferred_tokens"] > 0
        assert working_in(mine / "state" / "mine")
    finally:
        clusterctl("down")
    assert not working_in(mine / "state" / "mine")
    assert reply["request_id"] in clusterctl("logs", "router")
