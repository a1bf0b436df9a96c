import os
import socket
import sys
from pathlib import Path

from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import FREE_PORT_FLAGS, run_cli, with_free_ports


def findings(done, level):
    """Return the findings of one level, by check."""
    assert "Traceback" not in done.stderr
    found = {}
    for line in done.stdout.splitlines():
        if line.startswith(f"{level} "):
            _, check, text = line.split(maxsplit=2)
            found[check] = f"{found.get(check, '')} {text}"
    return found


def test_a_sound_setup_passes_beside_its_running_cluster_and_a_users_router_py(tiny_cluster, tmp_path):
    port = tiny_cluster.http_url.rpartition(":")[2]
    (tmp_path / "router.py").write_text("raise SystemExit(9)")
    (tmp_path / "c.yaml").write_text(f"model: {tiny_checkpoint()}\nhttp_port: {port}\ngrpc_port: 0\ndashboard_port: 0")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    stores = "--store", "auto", "--store", (tmp_path / "kv").as_uri()
    done = tiny_cluster.cli("doctor", "--config", "c.yaml", *stores, cwd=tmp_path, env=path)
    passed = findings(done, "ok")
    assert set(passed) == {"command", "machine", "folders", "options", "ports", "model", "memory", "store"}
    assert f"{port} is in use by this cluster" in passed["ports"]
    assert "MiB in float32" in passed["memory"]
    assert passed["store"].count("takes and returns a value") == 2
    assert done.stdout.endswith("Ready for `up`.\n")


def test_every_fault_is_found_in_one_run_with_its_remedy(tmp_path):
    (other := tmp_path / "clusterctl").touch(mode=0o755)
    (tmp_path / "keys").write_text("# none\n")
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run_cli(
            *("doctor", "--model", tiny_checkpoint(), *with_free_ports("--http-port", busy.getsockname()[1])),
            *("--store", f"valkey://:hunter2@127.0.0.1:{deaf.getsockname()[1]}", "--api-key-file", tmp_path / "keys"),
            env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
            check=False,
        )
    failed = findings(done, "fail")
    assert done.returncode == 1 and set(failed) == {"options", "ports", "store"}
    assert "--http-port" in failed["ports"] and "--store" in failed["store"] and "one key a line" in failed["options"]
    assert f"another clusterctl, {other}, is first" in findings(done, "warn")["command"]
    assert "hunter2" not in done.stdout + done.stderr


def test_a_pool_that_cannot_fit_and_a_folder_that_cannot_be_made_fail(tmp_path):
    (tmp_path / "file").touch()
    flags = "--model", tiny_checkpoint(), "--num-blocks", 2**31, *FREE_PORT_FLAGS
    done = run_cli("doctor", *flags, env={"CLUSTERCTL_HOME": str(tmp_path / "file")}, check=False)
    failed = findings(done, "fail")
    assert done.returncode == 1 and "use at most" in failed["model"] and "$CLUSTERCTL_HOME" in failed["folders"]
    assert "not checked" in findings(done, "warn")["store"]
