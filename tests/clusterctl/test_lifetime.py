"""However a cluster ends, or fails to start, it leaves nothing behind."""

import json
import os
import signal
import socket
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import COMMAND, FREE_PORT_FLAGS, Foreground, command_of
from tests.support.http_servers import serving

pytestmark = pytest.mark.cluster


def refusal(home, *flags, env=None):
    """Return the last line of an `up` that must fail."""
    with Foreground(home, *flags, env=env) as up:
        assert up.wait_for_exit() == 1
        up.assert_nothing_left()
        assert "Traceback" not in up.output
        assert up.output.splitlines()[-1].startswith("error: ")
        return up.output.splitlines()[-1]


def test_a_busy_port_is_named_before_anything_slow_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use; choose another with --http-port" in refusal(tmp_path, "--http-port", port)
    assert "Starting Ray" not in (tmp_path / "output").read_text()


def test_listening_beyond_loopback_needs_a_key_or_saying_so(tmp_path):
    # The size is checked next, so none of these gets as far as a socket.
    flags = "--host", "0.0.0.0", "--store-size", "much"
    assert "--allow-no-key" in refusal(tmp_path, *flags)
    assert "--store-size" in refusal(tmp_path, *flags, "--allow-no-key")
    assert "--store-size" in refusal(tmp_path, *flags, env={"CLUSTERCTL_API_KEY": "key"})


def test_a_full_state_disk_is_named(tmp_path):
    namespace = "unshare", "--map-root-user", "--mount"
    if subprocess.run([*namespace, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("this machine does not allow mount namespaces")
    script = 'mount -t tmpfs -o size=64k none "$CLUSTERCTL_HOME"; cat /dev/zero > "$CLUSTERCTL_HOME/full"; exec "$@"'
    command = [*namespace, "sh", "-c", script, "sh", *COMMAND, "up", *FREE_PORT_FLAGS]
    done = subprocess.run(command, env=os.environ | {"CLUSTERCTL_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"error: the disk of {tmp_path}/default is full (No space left on device); make room" in done.stderr


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_a_gated_model_says_how_to_get_in(tmp_path):
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), GatedHub)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        line = refusal(tmp_path, "--model", "someone/gated", env=env)
    assert "someone/gated" in line and "HF_TOKEN" in line


def test_too_little_memory_is_refused_with_the_sizes(tmp_path):
    line = refusal(tmp_path, "--model", tiny_checkpoint(), "--num-blocks", 2**31)
    assert "GiB" in line and "--num-blocks" in line


def test_a_store_that_does_not_answer_fails_the_start_without_showing_its_password(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"valkey://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        line = refusal(tmp_path, "--model", tiny_checkpoint(), "--store", url)
    assert "valkey" in line and "refused" in line
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("number", "once_there_is"),
    [(signal.SIGINT, "raylet"), (signal.SIGTERM, "gcs_server"), (signal.SIGKILL, "gcs_server")],
)
def test_a_signal_during_loading_ends_everything(tmp_path, number, once_there_is):
    with Foreground(tmp_path, "--model", tiny_checkpoint()) as up:
        up.wait_for(lambda: up.find(once_there_is))
        os.killpg(up.launcher.pid, number)
        assert up.wait_for_exit() == (-number if number == signal.SIGKILL else 128 + number)
        up.assert_nothing_left()
        assert "Traceback" not in up.output


@pytest.mark.parametrize("victim", ["clusterctl.launch.reaper", "clusterctl.launch.supervise"])
def test_the_reaper_and_the_supervisor_each_clear_up_after_the_other(tmp_path, victim):
    with Foreground(tmp_path, "--model", tiny_checkpoint()) as up:
        up.wait_for(lambda: up.find("gcs_server"))
        up.find(victim).kill()
        assert up.wait_for_exit() == 1
        up.assert_nothing_left()
        assert "ended unexpectedly" in up.output


def test_a_killed_launcher_leaves_nothing_and_the_next_start_works(tmp_path):
    with Foreground(tmp_path, "--model", tiny_checkpoint()) as up:
        up.wait_for(lambda: up.find("dashboard.py")).kill()  # which fails Ray's first attempt to start
        up.wait_for_output("Serving")
        assert "trying again" in up.cli("logs", "supervisor").stdout
        assert sum(command_of(process).split(" ")[0].endswith("gcs_server") for process in up.processes()) == 1
        endpoints = json.loads(up.cli("status", "--json").stdout)["endpoints"]
        assert "is running already" in up.cli("up", check=False).stderr
        assert up.find("raylet") and up.find("ray::decode-0 serving") and up.find("cluster.router_host.router_process")
        up.launcher.kill()
        up.assert_nothing_left()

    # On the same ports, and with more workers than Ray has CPUs.
    ports = [f"--{kind}-port={endpoints[kind].rsplit(':')[-1]}" for kind in ("grpc", "http", "dashboard")]
    two_cpus = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    with Foreground(tmp_path, "--model", tiny_checkpoint(), "--decode", 2, *ports, env=two_cpus) as up:
        up.wait_for_output("Serving")
        status = json.loads(up.cli("status", "--json").stdout)
        assert all(status["endpoints"][kind] == endpoints[kind] for kind in ("grpc", "http", "dashboard"))
        assert [worker["state"] for worker in status["workers"]] == ["ready"] * 3
        assert json.loads(up.cli("generate", "hello", "--max-tokens", 4, "--json").stdout)["token_ids"]

        # Nothing can replace Ray's head, so its loss ends the cluster, with Ray's logs kept.
        up.find("gcs_server").kill()
        assert up.wait_for_exit() == 1
        up.assert_nothing_left()
        assert "error: Ray's gcs_server ended" in up.output
        assert (up.folder / "logs" / "ray" / "raylet.out").exists()
        assert not list((up.folder / "logs" / "ray").glob("clusterctl-*"))  # our own logs, which Ray's folder links to
