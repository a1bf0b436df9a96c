"""A cluster runs on a Ray of two hosts. The tests run in order, and the last one ends that Ray."""

import json
import sys

import pytest

from cluster.runtime.environment import NODE_RESOURCES
from cluster.stores.processes import find_vineyardd
from llm_engine.backends.cpu.host import host_instruction_sets
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import COMMAND, wait_until
from tests.support.hosts import two_hosts
from tests.support.stores import PASSWORD, require

pytestmark = pytest.mark.cluster
# A worker's process has the title of its task, and between two tasks that of its class.
WORKER_TITLES = ("ray::prefill-", "ray::decode-", "ray::PrefillWorker", "ray::DecodeWorker")
PROMPT = list(range(10, 110))
GREEDY = f"""
import json
from dataclasses import asdict
from clusterctl import Client

with Client() as client:
    reply = client.generate({PROMPT}, max_tokens=8, temperature=0, ignore_eos=True)
print(json.dumps([reply.token_ids, asdict(reply.route)]))
"""
# Runs on the host of `up`. `ip` is started beforehand, so that the cut comes long before the stream could end.
CUT_IN_MID_STREAM = f"""
import json, subprocess
from dataclasses import asdict
from clusterctl import Client
from clusterctl.sdk.replies import join_deltas

long = dict(max_tokens=1900, temperature=1.0, seed=7, ignore_eos=True)
with Client() as client, subprocess.Popen(["ip", "-batch", "-"], stdin=subprocess.PIPE) as ip:
    short = client.generate({PROMPT}, max_tokens=8, temperature=0, ignore_eos=True)
    undisturbed = client.generate({PROMPT}, **long)
    stream = client.stream({PROMPT}, cache_salt="not drafted from the answer before", **long)
    first = [next(stream), next(stream)]
    ip.communicate(b"link set cable down\\n")
    cut = join_deltas([*first, *stream])
print(json.dumps([[reply.token_ids, asdict(reply.route)] for reply in (short, undisturbed, cut)]))
"""


@pytest.fixture(scope="module")
def hosts():
    require("valkey")
    with two_hosts() as (near, far):
        server = ("valkey-server", "--bind", near.address, "--port", 7000, "--requirepass", PASSWORD, "--save", "")
        near.env["CLUSTERCTL_STORE_PASSWORD"] = PASSWORD
        near.wait_for_output(near.spawn("valkey.log", *server), "valkey.log", "Ready to accept")
        near.env["RAY_health_check_failure_threshold"] = "2"  # or Ray takes a minute to give a silent node up
        seat = f"--resources={json.dumps(NODE_RESOURCES | {'seat': 1})}"
        near.start_ray("--head", "--labels=side=near", seat, "--include-dashboard=false", f"--temp-dir={near.folder}")
        far.start_ray(f"--address={near.address}:6379", "--labels=side=far", seat)
        yield near, far


def up(near, *flags, prefill="near"):
    model = ("--model", tiny_checkpoint(), "--dtype=float32", "--disaggregate=always")
    return ("up", f"--ray-address={near.address}:6379", *model, f"--prefill-label=side={prefill}", *flags)


def tiers(near):
    return "--store=auto", f"--store=valkey://{near.address}:7000?timeout=20"


def poll(condition, timeout_s=120):
    """Wait for a condition that starts a command each time."""
    return wait_until(condition, timeout_s, every_s=1)


def workers(near):
    return json.loads(near.cli("status", "--json").stdout)["workers"]


def store_on(host, near):
    stores = json.loads(near.cli("status", "--json").stdout)["stores"]
    return next(store for store in stores if (store["kind"], store["host"]) == ("vineyard", host.address))


def hand_over(near, prompt):
    return json.loads(near.cli("generate", prompt, "--max-tokens=4", "--temperature=0", "--json").stdout)["route"]


def wait_for_no_actors(hosts):
    wait_until(lambda: not any(host.processes(title) for host in hosts for title in WORKER_TITLES))


def test_a_layout_whose_workers_share_no_store_is_refused(hosts):
    near, far = hosts
    refused = near.cli(*up(near, "--detach", "--decode-label=side=far"), check=False)
    assert refused.returncode == 1
    assert f"a worker on {far.address} would share no store" in refused.stderr
    wait_for_no_actors(hosts)


def test_a_pair_on_another_host_hands_over_through_a_vineyard_of_its_own(hosts):
    near, far = hosts
    require("vineyard")
    flags = "--detach", "--store=vineyard?timeout=20", "--decode-label=side=far", "--worker-timeout=60"
    with near.pretend(features=[], memory_bytes=32 << 20):  # It could not run one worker.
        started = near.cli(*up(near, *flags, prefill="far"))
    assert [worker["host"] for worker in workers(near)] == [far.address] * 2
    assert "rounding" not in started.stdout + started.stderr
    assert store_on(near, near)["capacity_bytes"] < store_on(far, near)["capacity_bytes"]

    def check_hand_over(word):
        route = hand_over(near, f"{word} " * 100)
        assert route["transferred_tokens"] >= 100
        assert route["recomputed_tokens"] == 0
        assert store_on(far, near)["cached_bytes"] > 0

    check_hand_over("hello")
    assert store_on(near, near)["cached_bytes"] == 0
    near.cli("cache", "clear")
    assert store_on(far, near)["cached_bytes"] == 0

    (server,) = far.processes("vineyardd")
    server.kill()
    poll(lambda: (store := store_on(far, near))["restarts"] and store["pid"] and store["state"] == "ready")
    check_hand_over("again")

    near.cli("down")
    wait_for_no_actors(hosts)
    wait_until(lambda: not far.processes("vineyardd"))


@pytest.mark.skipif(host_instruction_sets() == ["generic"], reason="needs two instruction sets")
def test_hosts_of_other_processors_and_sizes_hand_off_and_leave_no_hit_to_a_later_cluster(hosts):
    near, far = hosts
    with far.pretend(features=[], memory_bytes=340 << 20):
        started = near.cli(*up(near, "--detach", *tiers(near), "--decode-label=side=far", "--worker-timeout=60"))
    said = " ".join((started.stdout + started.stderr).split())
    assert "promise 1, the same tokens on any route, holds only within rounding" in said
    assert "--instruction-set generic would make them alike" in said
    prefill, decode = workers(near)
    assert "/generic/" in decode["arithmetic"] and "/generic/" not in prefill["arithmetic"]
    assert 10 * decode["blocks_total"] < prefill["blocks_total"]
    tokens, route = json.loads(near.run(sys.executable, "-c", GREEDY).stdout)
    assert tokens == reference.greedy(tiny_checkpoint(), PROMPT, 8)
    assert (route["transferred_tokens"], route["recomputed_tokens"]) == (100, 0)
    near.cli("down")  # The last test asks the same store for this prompt.
    wait_for_no_actors(hosts)


def test_a_node_is_drained_growth_without_a_node_is_refused_and_down_leaves_ray_running(hosts):
    near, far = hosts
    limits = "--worker-timeout=60", "--placement-timeout=8"
    near.cli(*up(near, "--detach", *tiers(near), "--decode=2", "--decode-resource=seat=1", *limits))
    places = {worker["host"]: worker["id"] for worker in workers(near) if worker["role"] == "decode"}
    assert places.keys() == {near.address, far.address}
    poll(lambda: f"{places[far.address]} INFO loading" in near.cli("logs").stdout)

    assert far.processes("ray::decode-0 serving")
    assert bool(far.processes("vineyardd")) == bool(find_vineyardd())
    drained = near.cli("drain", "--node", far.address, check=False)
    assert drained.returncode == 1
    assert f"is empty, but the replacement of {places[far.address]} did not start" in drained.stderr
    wait_until(lambda: not far.processes("ray::decode-"))
    near.cli("scale", "--decode", 1)  # which gives up the replacement that has nowhere to go
    assert "it needs 0.01 CPU" in near.cli("scale", "--decode", 2, check=False).stderr
    assert [(worker["host"], worker["state"]) for worker in workers(near)] == [(near.address, "ready")] * 2
    assert hand_over(near, "hello")["transferred_tokens"] > 0
    wait_until(lambda: not far.processes("vineyardd"))

    near.cli("down")
    wait_for_no_actors(hosts)
    assert near.processes("gcs_server")
    assert far.processes("raylet")


def test_kv_crosses_hosts_a_stream_outlives_its_host_and_losing_the_head_ends_up(hosts):
    near, far = hosts
    flags = *tiers(near), "--decode-label=side=far", "--instruction-set=generic"
    with far.pretend(features=[]):
        launcher = near.spawn("up.log", *COMMAND, *up(near, *flags))
        near.wait_for_output(launcher, "up.log", "Serving")
    assert "rounding" not in (near.folder / "up.log").read_text()
    assert [worker["host"] for worker in workers(near)] == [near.address, far.address]

    short, undisturbed, cut = json.loads(near.run(sys.executable, "-c", CUT_IN_MID_STREAM).stdout)
    tokens, route = short
    assert tokens == reference.greedy(tiny_checkpoint(), PROMPT, 8)
    assert (route["decode_worker"], route["transferred_tokens"], route["recomputed_tokens"]) == ("decode-0", 100, 0)
    assert route["cached_tokens"] == 0  # The store has this prompt, but from heterogeneous hosts.
    assert cut[0] == undisturbed[0]
    assert "migration" in [event["kind"] for event in cut[1]["events"]]

    def degraded():
        return json.loads(near.cli("status", "--json").stdout)["degraded"]

    poll(lambda: degraded() == ["decode-0 is being replaced"], 300)  # the lost host's store is no fault
    near.cli("cache", "clear")

    (head,) = near.processes("gcs_server")
    head.kill()
    wait_until(lambda: launcher.poll() is not None)
    assert launcher.returncode == 1
    assert "error: Ray's" in (near.folder / "up.log").read_text()
