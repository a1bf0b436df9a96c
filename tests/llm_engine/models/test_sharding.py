"""Which degrees a model allows, and what a rank holds."""

from dataclasses import replace
from pathlib import Path

import pytest

from llm_engine.cache.spec import KV, State
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineOptions
from llm_engine.layers.parts import Linear
from llm_engine.model_facts import ModelFacts
from llm_engine.parallel.sharding import held_kv_heads, possible_degrees, shard_config
from llm_engine.planning import machine
from llm_engine.planning.facts import model_facts
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.quantization import rank_weight_bytes
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint


def plan(prefill_tp, decode_tp, family="llama", **options):
    options = EngineOptions(str(tiny_checkpoint(family)), prefill_tp=prefill_tp, decode_tp=decode_tp, **options)
    return plan_engine(options, workers=prefill_tp + decode_tp)


def test_possible_degrees():
    def degrees(heads, *caches):
        return possible_degrees(ModelFacts(None, None, heads, caches, 0, 0, 0, "float32", ()))

    assert degrees(9, KV(3, 16)) == [1, 3, 9]
    assert degrees(12, KV(4, 16)) == [1, 2, 4, 12]
    assert degrees(12, KV(4, 16), State(4, ())) == [1, 2, 4]
    assert degrees(12, KV(4, 16, 8), KV(2, 32)) == [1, 2]


@pytest.mark.parametrize("degrees", [(3, 1), (1, 8)])
def test_an_impossible_degree_is_refused_with_the_possible_ones(degrees):
    with pytest.raises(StartError, match=rf"degree of {max(degrees)} cannot split .* choose from 1, 2, 4$"):
        plan(*degrees)


def test_the_fallback_and_a_lone_process_refuse_ranks():
    with pytest.raises(StartError, match=r"runs through Transformers.*the only possible degree is 1"):
        plan(2, 2, "gpt2")
    with pytest.raises(StartError, match="needs a process for each rank"):
        plan_engine(EngineOptions(str(tiny_checkpoint()), decode_tp=2))


def test_each_pair_of_degrees_has_its_own_keys():
    assert len({plan(*degrees).fingerprint for degrees in [(1, 1), (2, 1), (1, 2), (2, 2)]}) == 4


def test_the_store_is_split_so_that_every_rank_has_whole_chunks():
    config = plan(1, 1)
    config = replace(config, layout=replace(config.layout, caches=(KV(6, 16),)))
    pairs = [(1, 1), (2, 1), (2, 3), (12, 1)]
    assert [replace(config, prefill_tp=p, decode_tp=d).kv_shards for p, d in pairs] == [1, 2, 6, 6]


def test_a_rank_reads_only_its_shard():
    config = plan(4, 4)
    folder, ranks = Path(config.folder), [shard_config(config, rank, 4) for rank in range(4)]
    assert [list(held_kv_heads(rank)) for rank in ranks] == [[0], [0], [1], [1]]
    weights, linears = (
        open_weights(config),
        [w for w in ranks[0].graph.weights() if isinstance(w, Linear)],
    )
    held = sum(weights.matrix(part).numel() for linear in linears for part in linear.parts)
    facts = model_facts(open_checkpoint(config.model, folder))
    assert 4 * held == pytest.approx(rank_weight_bytes(config.model, facts, "float32", 4)[0], rel=0.01)
    assert held < 0.7 * facts.parameters


def test_each_rank_takes_a_gpu(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)] * 3)
    assert plan(2, 1, device="cuda").device == "cuda"
    with pytest.raises(StartError, match=r"\(4\), but torch finds 3"):
        plan(2, 2, device="cuda")
