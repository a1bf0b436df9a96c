"""Speculation gives the tokens and the logprobs of `off`, bit for bit, on the real kernels."""

import json
import shutil
from dataclasses import replace

import pytest

from clusterctl import LLM, StartError, StructuredOutputs
from llm_engine.config import EngineOptions
from llm_engine.core.engine import Engine
from llm_engine.core.scheduler import Scheduler
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.speculation.policy import DraftModelCost, StepCost
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Request, SamplingParams
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, Stream, random_prompt
from tests.support.recurrent_families import RECURRENT_FAMILIES, recurrent_checkpoint

pytestmark = pytest.mark.slow
OPTIONS = {"dtype": "float32", "token_budget": 48}
FORM = StructuredOutputs(regex=r'(\{"temperature in the shade": [0-9]{2}, "place": "[a-z]{4}"\}){2}')
PARAMS = [
    SamplingParams(max_tokens=90, logprobs=2, seed=seed, **own)
    for seed, own in enumerate(
        [
            {"temperature": 0},
            {"temperature": 0.7, "top_p": 0.9, "n": 3},
            {"temperature": 0.5, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
            {"temperature": 1, "stop_token_ids": range(100, 140), "min_tokens": 20, "logit_bias": {50: 2.0}},
            {"temperature": 0.7, "structured_outputs": FORM, "n": 2},
        ]
    )
]


@pytest.fixture(autouse=True)
def _rows_are_cheap(monkeypatch):
    """The policy would find that little pays on a tiny model, and its findings would depend on the machine."""
    monkeypatch.setattr(StepCost, "growth", lambda self, rows: 1.001)
    monkeypatch.setattr(DraftModelCost, "prices", lambda self, cost, rows: (0.05, 0.05))


@pytest.fixture
def verified(monkeypatch):
    """This list gets the drafted and the accepted tokens of each draft."""
    drafts, update = [], Scheduler.update

    def watched(self, step, results, on_computed):
        pairs = zip(step.plan.scheduled, results, strict=True)
        drafts.extend((len(each.draft.token_ids), result.accepted) for each, result in pairs if each.draft)
        return update(self, step, results, on_computed)

    monkeypatch.setattr(Scheduler, "update", watched)
    return drafts


def requests_for(config, params=PARAMS):
    text = TextProcessor(config)
    return [text.prepare(Request(random_prompt(40, own.seed), own)).engine_request for own in params]


def offline(config, requests):
    """Return the tokens of each sample of each request."""
    engine, tokens = Engine(config, CoreShare(1)), [[[] for _ in range(request.n)] for request in requests]
    for output in engine.generate(requests):
        tokens[output.prompt][output.sample].append(output.token)
    engine.close()
    return tokens


def predicting(requests, answers):
    """Have each request predict its first sample, with one token in 17 wrong."""
    return [
        replace(request, prediction_token_ids=tuple(t.id ^ (i % 17 == 16) for i, t in enumerate(samples[0])))
        for request, samples in zip(requests, answers, strict=True)
    ]


@pytest.mark.parametrize(("family", "num_blocks"), [("llama", 24), ("gemma3_text", 1024), ("qwen3_5", 200)])
def test_predictions_change_no_bit_with_preemption_windows_or_recurrent_state(family, num_blocks, verified):
    model = recurrent_checkpoint(family) if family in RECURRENT_FAMILIES else tiny_checkpoint(family)
    config = plan_engine(EngineOptions(str(model), num_blocks=num_blocks, **OPTIONS))
    plain = offline(replace(config, speculate=False), requests := requests_for(config))
    assert not verified
    assert offline(config, predicting(requests, plain)) == plain
    drafted, accepted = map(sum, zip(*verified, strict=True))
    assert drafted > accepted > 150


def test_a_draft_model_changes_no_bit(verified):
    model = str(tiny_checkpoint())
    config = plan_engine(EngineOptions(model, speculate=model, num_blocks=1024, **OPTIONS))
    plain = offline(replace(config, speculate=False, draft=None), requests := requests_for(config))
    assert offline(config, requests) == plain
    assert sum(accepted for _, accepted in verified) > 150


def test_the_tokens_that_a_grammar_forces_are_drafted(verified):
    config = plan_engine(EngineOptions(str(tiny_checkpoint()), num_blocks=1024, **OPTIONS))
    form = StructuredOutputs(regex="[ab]the quick brown fox jumps")
    [[tokens]] = offline(config, requests_for(config, [SamplingParams(seed=0, structured_outputs=form)]))
    assert sum(accepted for _, accepted in verified) >= len(tokens) - 5 > 0


def test_ranks_grammar_processes_and_a_migration_change_no_bit_and_routes_count_the_drafts():
    model = str(tiny_checkpoint("gemma3_text"))
    options = {"prefill_tp": 2, "decode_tp": 2, **OPTIONS}
    with LocalCluster(model, speculate="off", **options) as cluster:
        streams = [Stream(cluster, request) for request in requests_for(cluster.config)]
        plain = [stream.result().tokens for stream in streams]
        assert cluster.status().counters.drafted_tokens == 0
    with LocalCluster(model, speculate=model, **options) as cluster:
        requests = predicting(requests_for(cluster.config), plain)
        streams = [Stream(cluster, replace(request, id=str(index))) for index, request in enumerate(requests)]
        streams[0].wait_for(2)
        cluster.call(cluster.dispatcher.drain("decode-0"))
        assert [stream.result().tokens for stream in streams] == plain
        routes, counters = [route for stream in streams for route in stream.routes], cluster.status().counters
        assert counters.drafted_tokens == sum(route.drafted_tokens for route in routes)
        assert counters.accepted_tokens == sum(route.accepted_tokens for route in routes) > 100
        assert counters.recomputed_tokens == 0


def test_a_stop_string_within_a_draft_ends_the_answer_there(verified):
    with LLM(tiny_checkpoint(), num_blocks=1024, **OPTIONS) as llm:
        options = {"temperature": 0, "max_tokens": 40, "progress": False}
        (whole,) = llm.generate(random_prompt(40), **options)
        verified.clear()
        (cut,) = llm.generate(random_prompt(40), stop=(stop := whole.text[10:16]), **options)
    assert verified[0][1] >= len(cut.token_ids), "the first answer is the draft of the second"
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_ngram_works_on_the_torch_path_and_auto_leaves_that_alone(verified):
    options = EngineOptions(str(tiny_checkpoint()), attention_backend="reference", num_blocks=1024, **OPTIONS)
    plain = offline(config := plan_engine(options), requests := requests_for(config, PARAMS[:1]))
    assert not verified
    drafted = offline(plan_engine(replace(options, speculate="ngram")), predicting(requests, plain))
    assert [token.id for token in drafted[0][0]] == [token.id for token in plain[0][0]]
    assert verified


def test_what_cannot_be_a_draft_model_is_refused_by_name(tmp_path):
    model, other = str(tiny_checkpoint()), shutil.copytree(tiny_checkpoint(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for options, cause in (
        ({"speculate": str(other)}, "has another tokenizer"),
        ({"speculate": str(tmp_path / "missing")}, "--speculate takes auto, off, ngram or a draft model"),
        ({"speculate": str(recurrent_checkpoint())}, "has recurrent state"),
        ({"speculate": model, "attention_backend": "reference"}, "tuned CPU path"),
        ({"speculate": False}, "--speculate must be"),
        ({"draft_quantization": "int8"}, "applies to a draft model"),
    ):
        with pytest.raises(StartError, match=cause):
            plan_engine(EngineOptions(model, **options))
