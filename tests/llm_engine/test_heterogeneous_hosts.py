from contextlib import closing
from dataclasses import replace

import pytest

from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.heterogeneous_hosts import cluster_config, common_instruction_set, differences, worker_config
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint


def plan(folder=None, **options):
    return plan_engine(EngineOptions(str(folder or tiny_checkpoint()), device="cpu", **options))


def test_alike_hosts_keep_their_fingerprint_and_their_own_pools_within_the_smallest_ones_limit():
    plans = {"a": plan(num_blocks=500), "b": plan(num_blocks=10)}
    cluster = cluster_config(plans, alike=not differences(plans))
    assert (cluster.fingerprint, cluster.max_model_len) == (plan().fingerprint, 160)
    assert [note[:32] for note in cluster.notes] == ["On b: Sequences are limited to 1"]
    workers = [worker_config(place, each, cluster, alike=True) for place, each in plans.items()]
    assert [(each.num_blocks, each.max_model_len) for each in workers] == [(500, 160), (10, 160)]


def test_unlike_hosts_share_keys_that_no_other_cluster_has():
    plans = {"a": plan(instruction_set="generic"), "b": plan(attention_backend="reference")}
    assert differences(plans) == [f"{each.arithmetic} on {place}" for place, each in plans.items()]
    cluster, later = (cluster_config(plans, alike=False) for _ in range(2))
    assert len({each.fingerprint for each in (cluster, later, *plans.values())}) == 4
    for place, each in plans.items():
        worker = worker_config(place, each, cluster, alike=False)
        assert (worker.fingerprint, worker.arithmetic) == (cluster.fingerprint, each.arithmetic)


@pytest.mark.slow
def test_a_model_on_the_fallback_loads_under_the_clusters_fingerprint():
    own = plan(tiny_checkpoint("gpt2"))
    config = worker_config("a", own, cluster_config({"a": own}, alike=False), alike=False)
    with closing(load_model(config, CoreShare(1))):
        assert config.path == "fallback" and config.fingerprint != own.fingerprint


def test_a_late_host_may_not_store_other_bits_under_the_keys_of_alike_ones():
    with pytest.raises(StartError, match="late would compute with reference/cpu"):
        worker_config("late", plan(attention_backend="reference"), plan(), alike=True)


def test_hosts_that_read_another_model_are_refused():
    with pytest.raises(StartError, match="on b holds other weights"):
        cluster_config({"a": plan(), "b": plan(tiny_checkpoint(seed=1))}, alike=False)
    edited = replace(plan(), decoder=replace(plan().decoder, norm_eps=1.0))
    with pytest.raises(StartError, match="otherwise than the other hosts, in its decoder"):
        worker_config("b", edited, plan(), alike=False)


def test_the_suggested_instruction_set_is_the_fastest_that_all_have():
    assert common_instruction_set([["avx512", "avx2", "generic"], ["avx2-vnni", "avx2", "generic"]]) == "avx2"
    assert common_instruction_set([["avx2", "generic"], ["neon", "generic"]]) == "generic"
