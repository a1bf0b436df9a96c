"""`LLM` gives the vectors and the scores of sentence-transformers, from encoders and from decoders that rerank."""

import json
import random
import shutil

import numpy as np
import pytest

from clusterctl import LLM, RequestError
from llm_engine.backends.encoder import like_lengths
from llm_engine.checkpoint.encoders import ENCODER_TYPES
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.config import EngineOptions
from llm_engine.core.engine import Engine
from llm_engine.planning.encoders import encoder_options
from llm_engine.planning.facts import model_facts
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import RerankRequest
from llm_engine.text.reranking import prepare_pairs
from tests.support.checkpoints import tiny_checkpoint
from tests.support.embedding_models import expected_vectors, sentence_transformer, write_json
from tests.support.encoders import (
    DOCUMENTS,
    MINILM,
    MS_MARCO,
    POSITIONS,
    QUERY,
    classifier_reranker,
    cross_encoder_checkpoint,
    encoder_checkpoint,
    expected_scores,
    logit_reranker,
    scores_of,
)

pytestmark = pytest.mark.slow
TEXTS = [QUERY, *filter(None, DOCUMENTS)]


def open_llm(model, **options):
    return LLM(str(model), device="cpu", **options)


def plan(model, workers=1, **options):
    return plan_engine(EngineOptions(str(model), device="cpu", **options), workers)


def altered(source, folder, file, change):
    folder = shutil.copytree(source, folder / "model")
    write_json(folder / file, change(json.loads((folder / file).read_text()) if (folder / file).exists() else {}))
    return folder


@pytest.fixture(scope="module")
def reranker():
    with open_llm(cross_encoder_checkpoint("bert")) as llm:
        yield llm


def test_minilm_gives_the_vectors_of_sentence_transformers():
    with open_llm(MINILM) as llm:
        vectors = llm.embed(TEXTS, truncate_prompt_tokens=-1).vectors
        with pytest.raises(RequestError, match="more than the limit of 256 tokens"):
            llm.embed(TEXTS)
    np.testing.assert_allclose(vectors, expected_vectors(MINILM, TEXTS), atol=1e-5)


def test_ms_marco_gives_the_scores_of_sentence_transformers():
    with open_llm(MS_MARCO) as llm:
        ranking = llm.rerank(QUERY, DOCUMENTS)
    np.testing.assert_allclose(scores_of(ranking), expected_scores(MS_MARCO), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ENCODER_TYPES)
def test_a_bare_encoder_gives_the_mean_of_its_hidden_states(model_type):
    with open_llm(folder := encoder_checkpoint(model_type)) as llm:
        vectors = llm.embed(TEXTS, truncate_prompt_tokens=-1).vectors
    np.testing.assert_allclose(vectors, expected_vectors(folder, TEXTS), atol=2e-5)


@pytest.mark.parametrize("model_type", ENCODER_TYPES)
def test_a_cross_encoder_gives_the_scores_of_sentence_transformers(model_type):
    with open_llm(folder := cross_encoder_checkpoint(model_type)) as llm:
        scores = scores_of(llm.rerank(QUERY, DOCUMENTS))
    np.testing.assert_allclose(scores, expected_scores(folder), atol=1e-5)
    assert np.ptp(scores) > 1e-3


def test_an_encoder_follows_its_pooling_files(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    model = sentence_transformer(encoder_checkpoint("xlm-roberta", "AutoModelForMaskedLM"))
    model[1] = Pooling(32, ("cls", "max", "mean"), include_prompt=False)
    model.extend([Dense(96, 8), Normalize()])
    model.prompts = {"query": "the sky: "}
    model.save(str(tmp_path))
    with open_llm(tmp_path, token_budget=8) as llm:  # Each input is longer than a step's budget.
        vectors = llm.embed(TEXTS, prompt_name="query", truncate_prompt_tokens=-1).vectors
    np.testing.assert_allclose(vectors, expected_vectors(tmp_path, TEXTS, prompt_name="query"), atol=1e-5)


def test_a_cross_encoder_follows_what_sentence_transformers_saves(tmp_path):
    from sentence_transformers import CrossEncoder
    from torch.nn import Identity

    settings = {"max_length": 20, "activation_fn": Identity(), "prompts": {"p": "is "}, "default_prompt_name": "p"}
    CrossEncoder(str(cross_encoder_checkpoint("bert")), **settings).save(str(saved := tmp_path / "saved"))
    with open_llm(saved) as llm:
        np.testing.assert_allclose(scores_of(llm.rerank(QUERY, DOCUMENTS)), expected_scores(saved), atol=1e-5)
    with pytest.raises(StartError, match="made for another task"):
        plan(altered(saved, tmp_path, "modules.json", lambda old: [*old, {"type": "own.Head"}]))


def test_a_cross_encoder_may_be_pooling_and_dense_layers(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

    head = Dense(32, 1, activation_function=None, module_output_name="scores")
    norm = LayerNorm(32)
    norm.norm.weight.data.uniform_(0.5, 1.5)
    norm.norm.bias.data.normal_()
    modules = [Transformer(str(encoder_checkpoint("modernbert"))), Pooling(32, "cls"), Dense(32, 32), norm, head]
    CrossEncoder(modules=modules).save(str(tmp_path))
    with open_llm(tmp_path) as llm:
        np.testing.assert_allclose(scores_of(llm.rerank(QUERY, DOCUMENTS)), expected_scores(tmp_path), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
    ],
)
def test_the_checkpoints_activation_makes_the_score(tmp_path, file, setting):
    folder = altered(cross_encoder_checkpoint("bert"), tmp_path, file, lambda old: old | setting)
    with open_llm(folder) as llm:
        np.testing.assert_allclose(scores_of(llm.rerank(QUERY, DOCUMENTS)), expected_scores(folder), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: classifier_reranker("qwen3"), {}),
        (lambda: classifier_reranker("llama", template=None), {}),
        (lambda: logit_reranker("qwen3"), {"token_budget": 16}),
        (lambda: logit_reranker("gemma2"), {}),
        (lambda: logit_reranker("qwen3"), {"attention_backend": "reference"}),
    ],
)
def test_a_decoder_gives_the_scores_of_sentence_transformers(make, options):
    with open_llm(make(), dtype="float32", num_blocks=64, **options) as llm:
        scores = scores_of(llm.rerank(QUERY, DOCUMENTS))
    np.testing.assert_allclose(scores, expected_scores(make()), atol=1e-5)
    assert np.ptp(scores) > 1e-3


def test_a_decoder_computes_its_prompt_and_query_once():
    with open_llm(folder := logit_reranker("qwen3"), dtype="float32", num_blocks=64, max_num_seqs=1) as llm:
        ranking = llm.rerank(QUERY, DOCUMENTS, prompt_name="code")
    np.testing.assert_allclose(scores_of(ranking), expected_scores(folder, prompt_name="code"), atol=1e-5)
    assert ranking.usage.cached_tokens >= 16 * (len(DOCUMENTS) - 1)


def test_a_reranker_that_reads_logits_generates_in_the_same_steps():
    config = plan(logit_reranker("qwen3"), dtype="float32", num_blocks=64)
    pairs = prepare_pairs(TextProcessor(config), RerankRequest(QUERY, DOCUMENTS))
    prompt = EngineRequest("", [5, 6, 7], Sampling(4, temperature=0.0))
    engine = Engine(config)
    outputs = list(engine.generate([pairs[0], prompt, *pairs[1:]]))
    engine.close()
    scores = np.frombuffer(b"".join(each.embedding for each in sorted(outputs, key=lambda each: each.prompt)), "<f4")
    np.testing.assert_allclose(scores, expected_scores(logit_reranker("qwen3")), atol=1e-5)
    with open_llm(tiny_checkpoint("qwen3"), dtype="float32", num_blocks=64) as llm:
        [reply] = llm.generate([[5, 6, 7]], max_tokens=4, temperature=0)
    assert [each.token.id for each in outputs if each.token] == reply.token_ids


def test_pairs_are_cut_as_the_tokenizer_cuts_them():
    from transformers import AutoTokenizer

    folder, rng = cross_encoder_checkpoint("bert"), random.Random(0)
    text, reference = TextProcessor(plan(folder)), AutoTokenizer.from_pretrained(folder)
    for _ in range(500):
        query, document, length = "sky " * rng.randint(1, 30), "blue " * rng.randint(1, 30), rng.randint(5, POSITIONS)
        [pair] = prepare_pairs(text, RerankRequest(query, [document], truncate_prompt_tokens=length))
        expected = reference(query, document, truncation="longest_first", max_length=length)
        assert pair.prompt_token_ids == expected.input_ids
        assert pair.second_type_from == expected.token_type_ids.index(1)


def test_results_are_sorted_and_cut_to_top_n(reranker):
    documents = [*DOCUMENTS, DOCUMENTS[0]]
    whole = reranker.rerank(QUERY, documents)
    assert [each.relevance_score for each in whole.results] == sorted(scores_of(whole), reverse=True)
    assert all(each.document == documents[each.index] for each in whole.results)
    assert reranker.rerank(QUERY, documents, top_n=2).results == whole.results[:2]
    assert reranker.rerank(QUERY, documents, top_n=99).results == whole.results


def test_max_tokens_per_doc_cuts_each_document(reranker):
    cut = reranker.rerank(QUERY, ["the sky is blue"], max_tokens_per_doc=2)
    assert scores_of(cut) == scores_of(reranker.rerank(QUERY, ["the sky"]))


@pytest.mark.parametrize(
    ("query", "documents", "options", "param"),
    [
        ("", ["a"], {}, "query"),
        (["a"], ["a"], {}, "query"),
        ("a", [], {}, "documents"),
        ("a", "one text", {}, "documents"),
        ("a", [1], {}, "documents"),
        ("a", ["\ud800"], {}, "documents"),
        ("a " * 99, ["a"] * 100_000, {}, "query"),
        ("a", ["a"], {"top_n": 0}, "top_n"),
        ("a", ["a"], {"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ("a", ["a"], {"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ("a", ["a"], {"truncate_prompt_tokens": POSITIONS + 1}, "truncate_prompt_tokens"),
        ("a", ["a"], {"prompt_name": "web"}, "prompt_name"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_bad_request_names_its_parameter(reranker, query, documents, options, param):
    with pytest.raises(RequestError) as refusal:
        reranker.rerank(query, documents, **options)
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", param)


def test_a_model_answers_only_its_own_task(reranker):
    with pytest.raises(RequestError, match="is a reranker, and gives no embeddings"):
        reranker.embed("a")
    with pytest.raises(RequestError, match="is a reranker, and cannot generate"):
        reranker.generate("a")
    with open_llm(encoder_checkpoint("bert")) as llm, pytest.raises(RequestError, match="model, and cannot rerank"):
        llm.rerank("a", ["b"])


def test_a_decoders_options_are_ignored_with_a_note():
    shared = {"quantization": "int8", "num_blocks": 500, "speculate": "ngram", "kv_cache_dtype": "int8"}
    config = plan(encoder_checkpoint("roberta"), max_model_len=4096, **shared)
    assert config.fingerprint == plan(encoder_checkpoint("roberta")).fingerprint
    assert (config.max_model_len, config.num_blocks, config.speculate) == (POSITIONS, 0, False)
    assert config.layout.block_bytes == config.layout.stored_bytes(512) == config.layout.peak_blocks(512) == 0
    notes = " ".join(config.notes)
    assert all(f"--{name.replace('_', '-')}" in notes for name in (*shared, "max_model_len"))
    assert "has no modules.json" in notes


def test_tensor_parallelism_and_adapters_are_refused():
    facts = model_facts(open_checkpoint("model", encoder_checkpoint("bert")))
    with pytest.raises(StartError, match="is an encoder, which takes no LoRA adapters"):
        encoder_options(EngineOptions(lora=("name=path",)), facts)
    with pytest.raises(StartError, match="is an encoder, which has no tensor parallelism"):
        plan(encoder_checkpoint("bert"), workers=2, prefill_tp=2)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "another task, as BertForToken"),
        ("config.json", {"architectures": ["BertForSequenceClassification"], "id2label": {0: "a", 1: "b"}}, "a classi"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "no tensor classifier.bias"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key positions"),
        ("config.json", {"intermediate_size": 64}, "its config.json describes"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer"}], "without Pooling"),
    ],
)
def test_an_encoder_whose_results_would_be_wrong_is_refused(tmp_path, file, content, words):
    folder = altered(encoder_checkpoint("bert"), tmp_path, file, lambda old: old | content if old else content)
    with pytest.raises(StartError, match=words):
        plan(folder)


def test_a_reward_model_is_no_reranker():
    chat = "{% for each in messages if each.role in ('user', 'assistant') %}{{ each.content }}{% endfor %}"
    with pytest.raises(StartError, match="may be a reward model"):
        open_llm(classifier_reranker("llama", chat), num_blocks=64)


def test_batches_of_like_length_hold_each_input_once_within_their_limits():
    rng = random.Random(0)
    for _ in range(200):
        lengths = [rng.randint(1, 150) for _ in range(rng.randint(1, 40))]
        batches = list(like_lengths(lengths, max_padding=20, max_tokens=128))
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        for batch in batches:
            own = [lengths[index] for index in batch]
            assert own[0] == max(own)
            assert len(own) == 1 or own[0] * len(own) <= min(128, sum(own) + 20)
