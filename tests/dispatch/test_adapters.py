"""An adapter's requests give the same tokens on any route, and share KV only with their own adapter."""

import pytest

from llm_engine.checkpoint.lora.content import open_adapter
from llm_engine.disk_cache import cached_path
from llm_engine.planning.adapters import import_adapter
from llm_engine.spec.errors import RequestError
from tests.support.adapters import EVERY_LAYER, PATTERNS, peft_adapter, peft_greedy
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt

pytestmark = pytest.mark.slow
PROMPT = random_prompt(150)


def imported(cluster, **settings):
    folder = peft_adapter(tiny_checkpoint(), **settings)
    return import_adapter(cluster.config, "a", str(folder), print).id, folder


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
