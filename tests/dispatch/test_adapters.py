"""An adapter's requests give the same tokens on any route, and share KV only with their own adapter."""

import os
from dataclasses import replace

import pytest

from llm_engine.checkpoint.lora.content import open_adapter
from llm_engine.config import Adapter
from llm_engine.disk_cache import cached_path
from llm_engine.planning.adapters import import_adapter
from llm_engine.spec.errors import RequestError
from router.calls import ListPins, PinPrefix
from router.catalog import Catalog
from tests.support.adapters import EVERY_LAYER, PATTERNS, adapter_files, peft_adapter, peft_greedy
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt, wait_until

pytestmark = pytest.mark.slow
PROMPT = random_prompt(150)


def imported(cluster, **settings):
    folder = peft_adapter(tiny_checkpoint(), **settings)
    return import_adapter(cluster.config, "a", str(folder), print).id, folder


def set_adapters(cluster, served, needed):
    config = replace(cluster.config, adapters=tuple(Adapter(each, "", each, 8) for each in served))
    deployment = replace(cluster.dispatcher.deployment, config=config, unnamed_adapter_ids=tuple(needed))
    cluster.on_loop(cluster.router.set_catalog, Catalog((deployment,)))


def test_mixed_requests_are_handed_over_between_degrees_and_hit_only_their_own_kv():
    with LocalCluster(tiny_checkpoint(), prefill_tp=2, token_budget=64) as cluster:
        adapters = [("", None), imported(cluster, **EVERY_LAYER), imported(cluster, **PATTERNS)]
        expected = [peft_greedy(tiny_checkpoint(), folder, PROMPT, 8) for _, folder in adapters]
        assert len({tuple(tokens) for tokens in expected}) == 3
        cold = [cluster.generate(PROMPT, adapter=adapter) for adapter, _ in adapters]
        assert [(each.route.cached_tokens, each.route.recomputed_tokens) for each in cold] == [(0, 0)] * 3
        cluster.forget_on_workers()
        warm = [stream.result() for stream in [cluster.submit(PROMPT, adapter=adapter) for adapter, _ in adapters]]
        assert [each.route.cached_tokens for each in warm] == [128] * 3
        assert [each.token_ids for each in cold] == [each.token_ids for each in warm] == expected


def test_a_stream_keeps_its_adapter_when_its_worker_dies():
    with LocalCluster(tiny_checkpoint(), decode=2) as cluster:
        options = {"adapter": imported(cluster, **EVERY_LAYER)[0], "temperature": 1.0, "seed": 3}
        whole = cluster.generate(PROMPT, 1500, **options)
        stream = cluster.submit(PROMPT, 1500, **options).wait_for(5)
        cluster.kill(stream.route.decode_worker)
        assert stream.result().token_ids == whole.token_ids
        assert stream.route.events[0].kind == "migration"


def test_a_lost_adapter_fails_its_own_requests_until_it_is_added_again():
    with LocalCluster(tiny_checkpoint()) as cluster:
        adapter, folder = imported(cluster, **PATTERNS | {"seed": 99})
        cached_path(f"adapters/{adapter}").write_bytes(b"damaged")
        open_adapter.cache_clear()
        with pytest.raises(RequestError, match="add it again"):
            cluster.generate(PROMPT, adapter=adapter)
        imported(cluster, **PATTERNS | {"seed": 99})
        assert cluster.generate(PROMPT, adapter=adapter).token_ids == peft_greedy(tiny_checkpoint(), folder, PROMPT, 8)
        assert not cluster.lost


@pytest.mark.parametrize("options", [{"decode_tp": 2}, {"attention_backend": "reference"}])
def test_workers_free_an_adapter_after_its_last_request_and_keep_the_others(options):
    with LocalCluster(tiny_checkpoint(), **options) as cluster:
        (old, _), (new, folder) = (imported(cluster, **PATTERNS | {"seed": seed}) for seed in (101, 102))
        set_adapters(cluster, [old, new], [old, new])
        stream = cluster.submit(PROMPT, 1500, adapter=old).wait_for(2)
        set_adapters(cluster, [new], [new])
        expected = peft_greedy(tiny_checkpoint(), folder, PROMPT, 8)
        assert cluster.generate(PROMPT, adapter=new).token_ids == expected
        assert cached_path(f"adapters/{old}").exists() or stream.finish_reasons[0]
        stream.cancel()
        wait_until(lambda: not adapter_files(old, os.getpid()))
        assert cluster.generate(PROMPT, adapter=new).token_ids == expected
        assert not cluster.lost


def test_a_pin_is_in_force_only_while_its_adapter_is_served():
    with LocalCluster(tiny_checkpoint()) as cluster:
        adapter = imported(cluster, **PATTERNS)[0]
        set_adapters(cluster, [adapter], [adapter])
        assert cluster.call(cluster.frontend.call(PinPrefix(PROMPT, "", adapter))) == 128
        for served in ([], [adapter]):
            set_adapters(cluster, served, [adapter])
            assert [pin.in_force for pin in cluster.call(cluster.frontend.call(ListPins()))] == [bool(served)]
            assert bool(cluster.status().stores[0].pinned_bytes) == bool(served)
