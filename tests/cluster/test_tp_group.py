"""Workers of several tensor-parallel ranks run on a real Ray."""

from contextlib import closing
from itertools import islice

import psutil
import pytest

from clusterctl.errors import UsageError
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.processes import has_ended
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until
from tests.support.ray_dashboard import QUICK_REFRESH, RayDashboard

pytestmark = pytest.mark.cluster
PROMPT = list(range(10, 110))
LONG = {"max_tokens": 120, "temperature": 1.0, "seed": 7, "ignore_eos": True}


@pytest.fixture(scope="module")
def tp_groups(tmp_path_factory):
    flags = {"model": tiny_checkpoint(), "dtype": "float32", "disaggregate": "always", "tp": 2}
    cluster = TestCluster(tmp_path_factory.mktemp("tp-groups"), **flags)
    cluster.env |= QUICK_REFRESH
    with cluster:
        yield cluster


def worker(cluster, name):
    return next(each for each in cluster.status()["workers"] if each["id"] == name)


def assert_hands_over(cluster, salt):
    with cluster.client() as client:
        reply = client.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True, cache_salt=salt)
    assert reply.token_ids == reference.greedy(tiny_checkpoint(), PROMPT, 8)
    route = reply.route
    assert (route.decode_worker, route.transferred_tokens, route.recomputed_tokens) == ("decode-0", len(PROMPT), 0)


def test_a_pools_own_degree_wins_over_tp_and_a_flag_wins_over_the_file(tmp_path):
    def degrees(**flags):
        options = make_launch_spec(flags, tmp_path / "up.yaml").options
        return options.prefill_tp, options.decode_tp

    (tmp_path / "up.yaml").write_text("tp: 2\nprefill-tp: 4\n")
    assert [degrees(), degrees(tp=3), degrees(decode_tp=1)] == [(4, 2), (3, 3), (4, 1)]
    with pytest.raises(UsageError, match="only one degree"):
        degrees(prefill=0)
    assert make_launch_spec({"prefill": 0, "decode_tp": 2}).options.prefill_tp == 2


def test_each_rank_is_an_actor_in_its_workers_placement_group(tp_groups):
    assert_hands_over(tp_groups, "first")
    dashboard = RayDashboard.of(tp_groups)
    answer = dashboard.get("api/v0/actors", detail=1)
    actors = {actor["name"]: actor for actor in answer.json()["data"]["result"]["result"]}
    for name in ("prefill-0", "decode-0"):
        ranks = [actors[f"{name} rank {rank}"] for rank in range(2)]
        assert [actor["pid"] for actor in ranks] == worker(tp_groups, name)["pids"]
        assert ranks[0]["placement_group_id"] == ranks[1]["placement_group_id"] is not None
        sockets = [each for actor in ranks for each in psutil.Process(actor["pid"]).net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    titles = {actor["pid"]: f"ray::{name} serving {tiny_checkpoint()}" for name, actor in actors.items()}
    wait_until(lambda: titles.items() <= dashboard.titles().items(), every_s=0.5)


def test_one_dead_rank_restarts_the_tp_group_and_its_stream_moves(tp_groups):
    ranks = [psutil.Process(pid) for pid in worker(tp_groups, "decode-0")["pids"]]
    with tp_groups.client() as client:
        undisturbed = client.generate(PROMPT, **LONG).token_ids
        # Far longer than is read, so that it cannot end before the kill.
        with closing(client.stream(PROMPT, **LONG | {"max_tokens": 1900}, cache_salt="killed")) as stream:
            tokens = (token for delta in stream for token in delta.token_ids)
            received = list(islice(tokens, 5))
            ranks[1].kill()
            received += islice(tokens, len(undisturbed) - len(received))
            wait_until(lambda: tp_groups.status()["counters"]["migrations"])
    assert received == undisturbed
    wait_until(lambda: (now := worker(tp_groups, "decode-0"))["restarts"] and now["state"] == "ready")
    assert all(map(has_ended, ranks))
    assert worker(tp_groups, "decode-0")["last_error"].startswith("its rank 1 ended")
    assert [(each["restarts"], len(each["pids"])) for each in tp_groups.status()["workers"]] == [(0, 2), (1, 2)]
    assert_hands_over(tp_groups, "after the restart")
