"""Every part of one locked-down cluster is harmed in turn. The last test stops it."""

import json
import shutil
import signal
import ssl
import subprocess
from contextlib import closing, suppress
from itertools import count, islice
from pathlib import Path

import httpx
import psutil
import pytest

from clusterctl import Client, RequestError
from clusterctl.launch.processes import has_ended
from clusterctl.launch.state import StateFolder
from clusterctl.sdk.admin_client import AdminClient
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import Foreground, command_of, wait_until

pytestmark = pytest.mark.cluster
API_KEY, SECOND_API_KEY, ADMIN_KEY = "api-key-in-a-file", "api-key-in-the-environment", "admin-key-of-the-operator"
PROMPT = list(range(10, 210))
LONG = {"max_tokens": 2000, "temperature": 1.0, "seed": 7, "ignore_eos": True}
SHUTDOWN_DELAY_S = 5
STREAMS = count()


def model():
    return tiny_checkpoint(max_position_embeddings=8192)


class Harmed(Foreground):
    def connect(self):
        self.endpoint = StateFolder("default", self.folder).endpoint()
        self.client = Client(self.endpoint.grpc, api_key=API_KEY, tls_cert=self.endpoint.tls_cert)
        self.admin = AdminClient(self.endpoint)
        trust = ssl.create_default_context(cafile=self.endpoint.tls_cert)
        self.http = httpx.Client(base_url=self.endpoint.http, verify=trust, timeout=60)

    def worker(self, name):
        return next(worker for worker in self.admin.status()["workers"] if worker["id"] == name)

    def process(self, name):
        return psutil.Process(self.worker(name)["pids"][0])

    def wait_until_whole(self):
        def whole():
            with suppress(RequestError):
                status = self.admin.status()
                parts = status["workers"] + status["stores"]
                busy = any(part.get("blocks_held") or part.get("leased_bytes") for part in parts)
                return not busy and all(part["state"] == "ready" for part in parts) and status

        return self.wait_for(whole)

    def assert_hands_over(self, salt):
        reply = self.client.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True, cache_salt=salt)
        assert reply.token_ids == reference.greedy(model(), PROMPT, 8)
        assert (reply.route.prefill_worker, reply.route.decode_worker) == ("prefill-0", "decode-0")
        assert (reply.route.transferred_tokens, reply.route.recomputed_tokens) == (len(PROMPT), 0)
        return reply

    def stream_through(self, harm):
        """Return the tokens and the route of a long stream, during which `harm` is done."""
        salt = f"stream {next(STREAMS)}"  # Else it would be drafted whole, and end before the harm is done.
        with closing(self.client.stream(PROMPT, cache_salt=salt, **LONG)) as stream:
            deltas = list(islice(stream, 20))
            harm()
            deltas += stream
        return [token for delta in deltas for token in delta.token_ids], deltas[-1].route


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    home = tmp_path_factory.mktemp("harmed")
    (home / "keys").write_text(f"\ufeff# ours\r\n{API_KEY}\r\n\r\n", encoding="utf-8")
    certificate = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *certificate.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=home, check=True)
    flags = ["--model", model(), "--dtype=float32", "--disaggregate=always", f"--shutdown-delay={SHUTDOWN_DELAY_S}"]
    flags += ["--store", "valkey" if shutil.which("valkey-server") else "auto", "--store-size=64MiB"]
    flags += ["--store", f"{(home / 'kv').as_uri()}?size=128MiB", "--shutdown-grace=120", "--follow-logs"]
    flags += ["--api-key-file", home / "keys", "--tls-cert", home / "cert.pem", "--tls-key", home / "key.pem"]
    with Harmed(home, *flags, env={"CLUSTERCTL_API_KEY": SECOND_API_KEY, "CLUSTERCTL_ADMIN_KEY": ADMIN_KEY}) as up:
        up.wait_for_output("Serving")
        up.connect()
        with up.client, up.admin, up.http:
            yield up


@pytest.fixture(scope="module")
def undisturbed(up):
    return up.client.generate(PROMPT, **LONG).token_ids


def test_up_and_status_describe_the_cluster(up):
    up.assert_hands_over("first")
    # Two layers of K and V, two heads of 16 numbers, four bytes each: 512 bytes a token.
    assert "64 MiB, room for 131,072 tokens" in up.output and "128 MiB, room for 262,144 tokens" in up.output
    status = json.loads(up.call("status", "--json").stdout)
    stored_bytes = pytest.approx(sum(path.stat().st_size for path in model().glob("*.safetensors")), rel=0.05)
    assert status["engine"] == {"path": "tuned", "quantization": "none", "weight_bytes": stored_bytes}
    assert status["model"] == str(model()) and status["endpoints"]["http"].startswith("https://127.0.0.1:")
    assert [(worker["id"], worker["role"], worker["state"], worker["host"]) for worker in status["workers"]] == [
        ("prefill-0", "prefill", "ready", "127.0.0.1"),
        ("decode-0", "decode", "ready", "127.0.0.1"),
    ]
    assert (status["stores"][1]["kind"], status["stores"][1]["pid"]) == ("file", None)
    assert status["counters"]["transferred_tokens"] >= len(PROMPT)
    table = up.call("status").stdout
    assert "decode-0" in table and "Hit rate" in table


def test_only_rays_housekeeping_runs_at_low_priority_and_nothing_has_loaded_torch(up):
    ours = [
        up.process("prefill-0"),
        up.process("decode-0"),
        up.find("router_process"),
        up.find("frontend_process"),
        up.find("clusterctl.launch.supervise"),
    ]
    assert {process.nice() for process in ours} == {psutil.Process().nice()}
    assert up.find("dashboard.py").nice() == up.find("ray::DashboardAgent").nice() == 10
    assert not up.find("ray::IDLE")
    assert not [process for process in ours if "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()]


def test_the_dashboard_shows_roles_and_logs_to_the_holder_of_its_token(up):
    token_file = up.folder / "dashboard.token"
    assert str(token_file) in up.output and "clusterctl dashboard`" in up.output
    with httpx.Client(base_url=up.admin.status()["endpoints"]["dashboard"], timeout=120) as dashboard:
        assert dashboard.get("/api/v0/actors").status_code == 401
        dashboard.headers["Authorization"] = f"Bearer {token_file.read_text()}"
        found = dashboard.get("/api/v0/actors", params={"detail": 1}).json()["data"]["result"]["result"]
        actors = {(actor["class_name"], actor["name"]): actor["actor_id"] for actor in found}
        assert set(actors) == {("PrefillWorker", "prefill-0"), ("DecodeWorker", "decode-0")}
        wanted = {"actor_id": actors["DecodeWorker", "decode-0"], "suffix": "err"}
        wait_until(lambda: "decode-0 INFO loading" in dashboard.get("/api/v0/logs/file", params=wanted).text)


def test_the_logs_are_on_stdout_and_their_tail_can_be_printed(up):
    headers = {"x-request-id": "on-stdout", "x-api-key": API_KEY}
    up.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    up.wait_for_output('"label": "on-stdout"')
    everything = up.call("logs", "decode-0").stdout.splitlines()
    assert up.call("logs", "decode-0", "--tail", "1").stdout.splitlines() == everything[-1:]
    [listed] = json.loads(up.call("list", "--json").stdout)
    assert listed == {"name": "default", "state": "serving", "http": up.endpoint.http, "grpc": up.endpoint.grpc}


def test_keys_open_what_they_should_and_show_nowhere(up):
    for key, code in [("wrong", 401), (API_KEY, 200), (SECOND_API_KEY, 200)]:
        assert up.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == code
    elsewhere = {"CLUSTERCTL_HOME": str(up.folder / "none"), "CLUSTERCTL_TLS_CERT": up.endpoint.tls_cert}
    drain = "drain", "decode-7", "--address", up.endpoint.grpc
    assert "admin key" in up.cli(*drain, env=elsewhere | {"CLUSTERCTL_API_KEY": API_KEY}, check=False).stderr
    said = up.cli(*drain, env=elsewhere | {"CLUSTERCTL_ADMIN_KEY": ADMIN_KEY}, check=False).stderr
    assert said == "error: there is no worker 'decode-7'; choose from prefill-0, decode-0\n"

    up.client.generate("a private question", max_tokens=2)
    run_folder = Path(json.loads((up.folder / "state.json").read_text())["run_folder"])
    files = [up.folder / "state.json", *up.folder.glob("logs/*"), *run_folder.glob("ray/session_latest/logs/*.*")]
    shown = [up.output, json.dumps(up.admin.status()), *(path.read_text(errors="replace") for path in files)]
    shown += [*map(command_of, up.processes()), str(up.find("clusterctl.launch.supervise").environ())]
    token = (up.folder / "dashboard.token").read_text()
    for secret in (API_KEY, SECOND_API_KEY, ADMIN_KEY, up.endpoint.admin_key, token, "private question"):
        assert not [text for text in shown if secret in text]
    assert not [path for path in (up.folder, run_folder, up.folder / "admin.key") if path.stat().st_mode & 0o077]


def test_a_drained_worker_hands_its_stream_on_and_is_replaced(up, undisturbed):
    old = up.process("decode-0")
    tokens, route = up.stream_through(lambda: up.admin.drain("decode-0"))
    assert tokens == undisturbed
    assert (route.decode_worker, route.recomputed_tokens) == ("prefill-0", 0)
    assert up.worker("decode-0")["state"] == "ready"
    assert has_ended(old) and up.worker("decode-0")["last_error"] is None
    assert (up.worker("decode-0")["drains"], up.worker("decode-0")["restarts"]) == (1, 0)
    with httpx.Client(base_url=up.admin.status()["endpoints"]["dashboard"], timeout=120) as dashboard:
        dashboard.headers["Authorization"] = f"Bearer {(up.folder / 'dashboard.token').read_text()}"
        actors = dashboard.get("/api/v0/actors").json()["data"]["result"]["result"]
    assert sorted(actor["name"] for actor in actors if actor["state"] == "ALIVE") == ["decode-0", "prefill-0"]


def test_a_killed_worker_costs_its_stream_nothing_and_comes_back(up, undisturbed):
    before = up.worker("decode-0")
    tokens, route = up.stream_through(up.process("decode-0").kill)
    assert tokens == undisturbed
    assert ("migration", "decode-0") in [(event.kind, event.worker) for event in route.events]
    up.wait_until_whole()
    after = up.worker("decode-0")
    assert after["restarts"] == before["restarts"] + 1
    assert after["last_error"].startswith("its process ended")
    reply = up.assert_hands_over("after a kill")
    assert f"in process {before['pids'][0]}" in up.call("logs", "decode-0").stdout
    lines = up.call("logs", "--request", reply.request_id).stdout.splitlines()
    assert {json.loads(line)["source"] if line[0] == "{" else line.split()[1] for line in lines} == {
        "router",
        "prefill-0",
        "decode-0",
    }


def test_a_stopped_worker_is_killed_and_gives_back_its_cores(up, undisturbed):
    stopped = up.process("decode-0")
    board = Path(json.loads((up.folder / "state.json").read_text())["run_folder"]) / "cores"
    tokens, _ = up.stream_through(stopped.suspend)
    assert tokens == undisturbed
    wait_until(lambda: has_ended(stopped) and not any(board.read_bytes()))
    up.wait_until_whole()
    up.assert_hands_over("after a stop")


def test_a_killed_store_comes_back(up):
    if (pid := up.admin.status()["stores"][0]["pid"]) is None:
        pytest.skip("neither Valkey nor Vineyard is installed")
    psutil.Process(pid).kill()
    up.wait_for_output("store is back")
    store = up.wait_until_whole()["stores"][0]
    assert store["pid"] != pid and store["restarts"] == 1
    up.assert_hands_over("after the store")


def test_a_stream_and_the_counters_outlive_a_killed_router_and_the_workers_stay(up, undisturbed):
    before = up.admin.status()
    tokens, _ = up.stream_through(psutil.Process(before["router"]["pid"]).kill)
    assert tokens == undisturbed
    after = up.wait_until_whole()
    assert after["counters"]["generated_tokens"] == before["counters"]["generated_tokens"] + len(tokens)
    assert after["counters"]["prompt_tokens"] >= before["counters"]["prompt_tokens"] > 0
    assert after["router"]["restarts"] == 1
    assert [worker["pids"] for worker in after["workers"]] == [worker["pids"] for worker in before["workers"]]
    assert up.http.get("/ready").status_code == 200
    up.assert_hands_over("after the router")


def test_stopped_helpers_are_replaced_and_those_that_cannot_be_are_continued(up, undisturbed):
    before = up.admin.status()
    parts = before["router"], *before["frontends"], before["stores"][0]
    replaced = [psutil.Process(part["pid"]) for part in parts if part["pid"]]
    continued = [up.find(name) for name in ("clusterctl.launch.supervise", "gcs_server", "raylet/raylet")]
    tokens, _ = up.stream_through(lambda: [process.suspend() for process in (*replaced, *continued)])
    assert tokens == undisturbed
    up.wait_for(lambda: all(map(has_ended, replaced)))
    after = up.wait_until_whole()
    assert after["router"]["last_error"] == "its process was stopped"
    assert not [process for process in continued if process.status() == psutil.STATUS_STOPPED]
    assert [worker["pids"] for worker in after["workers"]] == [worker["pids"] for worker in before["workers"]]
    up.assert_hands_over("after the stops")


def test_sigterm_fails_readiness_goes_on_admitting_and_lets_streams_finish(up, undisturbed):
    up.processes()
    decode, key = up.process("decode-0"), {"Authorization": f"Bearer {API_KEY}"}
    up.launcher.send_signal(signal.SIGTERM)
    wait_until(lambda: up.http.get("/ready").status_code == 503)

    def refuses():
        answer = up.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=key)
        return answer.status_code == 503 and answer.json()["error"]["code"] == "shutting_down"

    def hold_until_the_delay_is_over():
        decode.suspend()
        wait_until(refuses)
        with suppress(psutil.NoSuchProcess):
            decode.resume()

    tokens, _ = up.stream_through(hold_until_the_delay_is_over)
    assert tokens == undisturbed
    assert up.wait_for_exit() == 0
    up.assert_nothing_left()
