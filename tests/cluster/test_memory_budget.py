"""A host's memory is one budget: its division, the claims on it, and a real cluster that keeps to it."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.hosts.budget import Claim, HostBudget, MemoryReading
from cluster.hosts.division import WorkerMemory, divide, taken_bytes
from cluster.hosts.host import Host
from cluster.hosts.registry import Hosts
from cluster.runtime.placement import NoRoomError
from cluster.settings import HEAD_BYTES, OWN_RAY_BYTES
from cluster.stores.servers import with_stores
from clusterctl import RequestError
from kv_store import StoreSpec
from llm_engine.config import DEFAULT_MODEL, EngineOptions
from llm_engine.planning import machine
from llm_engine.planning.host_memory import NO_OTHER_PARTS
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import GIB, MIB
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import TestCluster, wait_until, working_in

OTHERS = with_stores(HEAD_BYTES + OWN_RAY_BYTES, ["valkey"], None)


@st.composite
def workers(draw):
    weights = draw(st.sets(st.sampled_from([("a", 500), ("b", 900)])))
    least, more = draw(st.integers(0, 50)), draw(st.integers(0, 200))
    return WorkerMemory(draw(st.integers(0, 300)), frozenset(weights), draw(st.integers(0, 9)), least, least + more)


@settings(derandomize=True, deadline=None)
@given(st.lists(workers(), max_size=6), st.integers(0, 4000), workers())
def test_a_division_fits_wastes_nothing_and_is_fair(present, extra_bytes, newcomer):
    fixed = sum(each.own_bytes for each in present) + sum(dict(w for e in present for w in e.mapped_weights).values())
    room = fixed + sum(each.least_blocks * each.block_bytes for each in present) + extra_bytes
    assert taken_bytes(present) == room - extra_bytes
    pools = list(zip(present, divide(room, present), strict=True))
    left = room - fixed - sum(each.block_bytes * blocks for each, blocks in pools)
    assert left >= 0 and all(each.least_blocks <= blocks <= each.most_blocks for each, blocks in pools)
    could_grow = [(each, blocks) for each, blocks in pools if blocks < each.most_blocks]
    assert not could_grow or left < sum(each.block_bytes for each, _ in could_grow)
    for small, small_blocks in could_grow:
        for large, large_blocks in pools:
            if large_blocks > large.least_blocks:
                assert large_blocks * large.block_bytes < (small_blocks + 1) * small.block_bytes
    after = divide(room, [*present, newcomer])
    assert all(new <= old for new, (_, old) in zip(after, pools, strict=False))


class Machine:
    """The hosts of a cluster that has planned for two workers of SmolLM2, with no Ray. `idle` models can sleep."""

    def __init__(self, monkeypatch, memory, free_bytes=22 * GIB, gpus=0):
        monkeypatch.setattr(machine, "free_memory_bytes", lambda: free_bytes)
        monkeypatch.setattr(machine, "total_memory_bytes", lambda: 24 * GIB)
        self.options = EngineOptions(DEFAULT_MODEL, device="cpu", memory=memory)
        self.config = plan_engine(self.options, 2, others=OTHERS)
        self.idle, self.hosts = [], Hosts.__new__(Hosts)
        vars(self.hosts).update(_settings=SimpleNamespace(ray_address=None), _free_room=self._free_room)
        vars(self.hosts).update(own=Host("here", None, ()), _own_resources={"CPU": 2, "GPU": gpus})
        self.store_bytes = min(self.config.store_bytes, 1440 * MIB)
        store = StoreSpec("valkey:///socket", self.store_bytes, owned=True)
        asyncio.run(self.hosts.own.open_budget(memory, OTHERS, [store]))
        self.budget = self.hosts.own.budget

    def claim(self, owner, count, **changes):
        return asyncio.run(self.hosts.claim_room(owner, replace(self.config, **changes), [1] * count))

    def full_bytes(self):
        claims = self.budget.claims
        pools = sum((claim.blocks - claim.memory.least_blocks) * claim.memory.block_bytes for claim in claims)
        return OTHERS.size_bytes + 1.5 * self.store_bytes + taken_bytes(claim.memory for claim in claims) + pools

    async def _free_room(self, _address, fits_without):
        if not fits_without(self.idle):
            return False
        owner = self.idle.pop(0)
        for claim in [claim for claim in self.budget.claims if claim.owner == owner]:
            claim.release()
        return True


@pytest.mark.parametrize("memory_mib", [2560, 3072, 4096, 8192])
def test_another_worker_takes_room_from_the_pools_which_get_it_back(monkeypatch, memory_mib):
    host = Machine(monkeypatch, f"{memory_mib}MiB")
    first = host.claim("a", 2)
    assert host.config.max_model_len == 8192
    assert [claim.blocks for claim in first] == [host.config.num_blocks] * 2
    (third,) = host.claim("a", 1)
    assert host.config.least_blocks <= first[0].blocks == third.blocks < host.config.num_blocks
    assert host.full_bytes() <= memory_mib * MIB
    third.release()
    assert first[0].blocks == host.config.num_blocks


def test_an_update_fits_in_three_gib_with_the_same_limits(monkeypatch):
    host = Machine(monkeypatch, "3GiB")
    host.claim("old", 2)
    later = plan_engine(host.options, 2, others=asyncio.run(host.hosts.others_for_plan(0)))
    assert later.max_model_len == host.config.max_model_len
    host.claim("new", 2, weights_id="other", num_blocks=later.num_blocks)
    assert host.full_bytes() <= 3 * GIB


def test_idle_models_sleep_only_for_workers_that_then_fit(monkeypatch):
    host = Machine(monkeypatch, "3GiB")
    host.claim("a", 2)
    host.claim("b", 2)
    with pytest.raises(NoRoomError, match=r"need at least 756.0 MiB .* within --memory 3.0 GiB.*another model is idle"):
        host.claim("c", 2)
    host.idle = ["b", "a"]
    with pytest.raises(StartError, match="ask for fewer workers") as refused:
        host.claim("c", 5)
    assert not isinstance(refused.value, NoRoomError) and len(host.budget.claims) == 4
    with pytest.raises(StartError, match="ask for fewer workers"):  # as when a sleeping model is scaled
        asyncio.run(host.hosts.check_fit("c", host.config, [1] * 5))
    asyncio.run(host.hosts.check_fit("c", host.config, [1] * 2))
    host.claim("c", 2)
    assert [claim.owner for claim in host.budget.claims] == ["a", "a", "c", "c"]


def test_models_that_start_at_once_get_all_of_their_room_or_none(monkeypatch):
    host = Machine(monkeypatch, "3GiB")

    async def start_both():
        claims = (host.hosts.claim_room(owner, host.config, [1, 1, 1]) for owner in "ab")
        return await asyncio.gather(*claims, return_exceptions=True)

    assert {type(each) for each in asyncio.run(start_both())} == {list, NoRoomError}
    assert len(host.budget.claims) == 3


def test_without_a_limit_many_models_keep_to_half_the_machine_and_a_set_size_is_kept(monkeypatch):
    host = Machine(monkeypatch, None)
    (fixed,) = host.claim("fixed", 1, has_fixed_pool=True, num_blocks=3000)
    for name in "abcde":
        host.claim(name, 2, weights_id=name)
    assert host.full_bytes() == pytest.approx(12 * GIB, rel=0.01) and fixed.blocks == 3000


def test_what_other_programs_take_counts_but_what_the_workers_hold_does_not(monkeypatch):
    host = Machine(monkeypatch, None)
    claims = host.claim("a", 2)
    monkeypatch.setattr("cluster.hosts.host.read_memory", lambda pids: MemoryReading(24 * GIB, (1 + len(pids)) * GIB))
    with pytest.raises(StartError, match="to spare with every KV cache at its smallest"):
        host.claim("a", 1)
    claims[0].pids = ["one", "two"]
    host.claim("a", 1)
    assert host.budget.others.free_bytes > 3 * GIB


def test_a_model_is_planned_for_the_free_gpus_or_waits_for_an_idle_one(monkeypatch):
    host = Machine(monkeypatch, None, gpus=2)
    host.claim("a", 1, device="cuda")[0].gpu_ids = ("0",)
    assert asyncio.run(host.hosts.others_for_plan(1)).busy_gpus == ("0",)
    with pytest.raises(NoRoomError, match=r"needs 2 free GPU.*--device cpu"):
        asyncio.run(host.hosts.others_for_plan(2))
    host.idle = ["a"]
    assert asyncio.run(host.hosts.others_for_plan(2)).busy_gpus == ()


def test_new_room_is_used_only_once_the_pools_have_given_it_back():
    async def scenario():
        budget = HostBudget("here", 1000, NO_OTHER_PARTS, MemoryReading(GIB, GIB))
        first, second = (Claim("a", WorkerMemory(100, frozenset(), 1, 10, 900)) for _ in range(2))
        budget.add([first])
        shrunk = asyncio.Future()
        first.resize = lambda: shrunk
        budget.add([second])
        settling = asyncio.create_task(budget.settled())
        await asyncio.sleep(0)
        assert (first.blocks, second.blocks, settling.done()) == (400, 400, False)
        shrunk.set_result(None)
        await settling

    asyncio.run(scenario())


@pytest.mark.cluster
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux measures proportional set sizes")
def test_a_cluster_with_full_pools_stays_within_its_memory_as_it_grows(tmp_path):
    wide = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}  # A token's KV is cheap to fill.
    models = [tiny_checkpoint(seed=seed, **wide) for seed in range(2)]
    flags = {"dtype": "float32", "max_model_len": 256, "prefill": 0, "store_size": "16MiB", "memory": "1700MiB"}
    chance = random.Random(0)
    with TestCluster(tmp_path, model=f"a={models[0]}", **flags) as cluster, cluster.client() as client:

        def answer(prompt, model="a", max_tokens=8):
            return client.generate(prompt, max_tokens=max_tokens, temperature=0, model=model).token_ids

        def pools():
            return [worker["blocks_total"] for worker in cluster.status()["workers"]]

        def fill(model, num_blocks):
            for _ in range(num_blocks // 15 + 1):
                answer(chance.choices(range(200), k=241), model, max_tokens=1)

        def used_bytes():
            return sum(process.memory_full_info().pss for process in working_in(tmp_path / "default"))

        prompt = list(range(100))
        first_answer, (whole,) = answer(prompt), pools()
        fill("a", whole)
        worker = psutil.Process(cluster.status()["workers"][0]["pids"][0])
        full_bytes = worker.memory_info().rss
        cluster.scale(decode=2)
        half = pools()[0]
        assert pools() == [half, half] and half < whole / 2
        assert full_bytes - worker.memory_info().rss > 300 * MIB
        cluster.add_model("b", str(models[1]), dtype="float32", max_model_len=256, prefill=0)
        third = pools()[0]
        assert pools() == [third] * 3 and third < half
        fill("a", 2 * third)
        fill("b", third)
        assert used_bytes() < 1700 * MIB
        with pytest.raises(RequestError, match="to spare within --memory"):
            cluster.scale(decode=9, model="a")
        cluster.remove_model("b")
        cluster.scale(decode=1)
        wait_until(lambda: pools() == [whole])
        assert answer(prompt) == first_answer
        assert [worker["restarts"] for worker in cluster.status()["workers"]] == [0]
