"""`LLM.embed` gives the vectors of sentence-transformers, for each kind of pooling, weights and decoder."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

from clusterctl import LLM, RequestError, StartError
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.text.tokenizer import folder_tokenizer
from llm_engine.weights_id import system_fingerprint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.embedding_models import (
    TEXTS,
    embedding_checkpoint,
    expected_vectors,
    sentence_transformer,
    write_json,
)
from tests.support.gguf_files import write_dequantized, write_gguf
from tests.support.rounding import TOLERANCE, RoundedModel

pytestmark = pytest.mark.slow
EVERY_MODE = "cls max mean mean_sqrt_len_tokens weightedmean lasttoken"


def open_llm(model, **options):
    return LLM(model, **{"device": "cpu", "dtype": "float32", "num_blocks": 256, "token_budget": 32} | options)


def embed(model, texts=TEXTS, engine=None, **options):
    with open_llm(model, **engine or {}) as llm:
        return np.array(llm.embed(texts, progress=False, **options).vectors)


def assert_close(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def llm():
    with open_llm(embedding_checkpoint(), max_model_len=200) as running:
        yield running


@pytest.fixture
def own_model(tmp_path):
    return shutil.copytree(embedding_checkpoint(), tmp_path / "model")


@pytest.mark.parametrize("prompt_name", [None, "query"])
def test_a_model_like_qwen3_embedding_gives_the_reference_vectors(llm, prompt_name):
    vectors = llm.embed(TEXTS, prompt_name=prompt_name, progress=False).vectors
    assert_close(vectors, expected_vectors(embedding_checkpoint(), prompt_name=prompt_name))


@pytest.mark.parametrize("template", ["$A", "<|im_start|> $A", "<|im_start|> $A <|im_end|>"])
def test_the_tokens_that_the_tokenizers_config_asks_for_are_added_once(own_model, template):
    """E5-Mistral's tokenizer.json adds only the first, and Transformers 5 goes by that file alone."""

    def surround_texts(template):
        tokenizer = Tokenizer.from_file(str(own_model / "tokenizer.json"))
        special = [("<|im_start|>", 1), ("<|im_end|>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
        tokenizer.save(str(own_model / "tokenizer.json"))

    surround_texts("<|im_start|> $A <|im_end|>")
    expected = expected_vectors(own_model)
    surround_texts(template)
    path = own_model / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"add_bos_token": True, "add_eos_token": True})
    assert_close(embed(own_model), expected)
    for_generation = Tokenizer.from_str(folder_tokenizer("model", own_model).json)
    assert len(for_generation.encode("a").ids) == len(template.split())


@pytest.mark.parametrize(
    ("family", "backend", "include_prompt"),
    [("qwen3", "cpu", False), ("gemma2", "reference", True), ("gpt2", "reference", False)],
)
def test_every_pooling_mode_is_that_of_the_reference(family, backend, include_prompt):
    model = embedding_checkpoint(family, EVERY_MODE, normalize=False, include_prompt=include_prompt)
    vectors = embed(model, engine={"attention_backend": backend}, prompt_name="query")
    assert_close(vectors, expected_vectors(model, prompt_name="query"))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_a_model_that_sentence_transformers_saves_is_followed(tmp_path, safe_serialization):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    chat = modules.Transformer(str(tiny_checkpoint("qwen3")))  # Its tokenizer has a chat template, which is then used.
    layers = [
        modules.Dense(128, 48, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        modules.Dense(48, 48, bias=False, use_residual=True),
    ]
    model = SentenceTransformer(
        modules=[chat, modules.Pooling(64, ("lasttoken", "mean")), *layers],
        prompts={"query": "the question"},
        default_prompt_name="query",
        truncate_dim=40,
    )
    model.save(str(tmp_path), safe_serialization=safe_serialization, create_model_card=False)
    assert_close(embed(tmp_path), expected_vectors(tmp_path))


def test_the_fingerprint_follows_the_pooling_and_its_weights(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def fingerprint(folder, mode, seed):
        layers = [modules.Transformer(str(tiny_checkpoint("qwen3"))), modules.Pooling(64, mode)]
        torch.manual_seed(seed)
        SentenceTransformer(modules=[*layers, modules.Dense(64, 8)]).save(str(folder), create_model_card=False)
        return system_fingerprint(plan_engine(EngineOptions(str(folder)), workers=1), "")

    cases = [("mean", 0), ("mean", 0), ("mean", 1), ("max", 0)]
    first, same, *others = (fingerprint(tmp_path / str(index), *case) for index, case in enumerate(cases))
    assert first == same and first not in others


def test_inputs_are_lowered_and_cut_as_the_reference_does(own_model):
    write_json(own_model / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    texts = [*TEXTS, "the sky " * 500_000]
    assert_close(
        embed(own_model, texts, truncate_prompt_tokens=-1), expected_vectors(own_model, [*TEXTS, "the sky " * 50])
    )
    with pytest.raises(RequestError, match="input 3: it has more than the limit of 20 tokens"):
        embed(own_model, texts)
    assert len(embed(own_model, engine={"max_model_len": 200})) == len(TEXTS)


def test_fewer_dimensions_are_normalized_again(llm):
    expected = expected_vectors(embedding_checkpoint(), truncate_dim=16, normalize_embeddings=True)
    assert_close(llm.embed(TEXTS, dimensions=16, progress=False).vectors, expected)


def test_token_ids_run_as_they_are(llm):
    ids = sentence_transformer(embedding_checkpoint()).tokenizer(TEXTS[0])["input_ids"]
    answer = llm.embed([ids, np.array(ids), TEXTS[0]], progress=False)
    assert answer.vectors == llm.embed(ids, progress=False).vectors * 3
    assert answer.usage.prompt_tokens == 3 * len(ids)


@pytest.mark.parametrize(("modes", "hits"), [("lasttoken", True), (EVERY_MODE, False)])
def test_no_bit_depends_on_the_batch_the_chunks_or_the_cache(modes, hits):
    model = embedding_checkpoint("qwen3", modes)
    with open_llm(model, token_budget=7, num_blocks=12) as llm:
        alone = [llm.embed(text, progress=False).vectors[0] for text in TEXTS]
        again = llm.embed(TEXTS * 2, progress=False)
    assert again.vectors == alone * 2 == embed(model, TEXTS * 2, {"token_budget": 256}).tolist()
    assert bool(again.usage.cached_tokens) == hits


def rounded_error(model, floats, **options):
    """The largest error of the tuned path's vectors, against Transformers with its roundings on `floats`."""
    rounded = RoundedModel(plan_engine(EngineOptions(str(model), device="cpu", dtype="float32", **options)), floats)
    tokenizer = Tokenizer.from_file(str(embedding_checkpoint() / "tokenizer.json"))

    def vector(text):
        hidden = rounded.model.base_model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[:, -1]
        return (hidden / hidden.norm()).numpy()

    texts = TEXTS[:3]  # A vector cannot tell at which token a long text was rounded otherwise.
    vectors = embed(model, texts, options)
    return max(rounded.error(own[None], partial(vector, text)) for own, text in zip(vectors, texts, strict=True))


def test_quantised_weights_give_the_vectors_of_transformers_with_the_same_roundings():
    assert rounded_error(embedding_checkpoint(), embedding_checkpoint(), quantization="int8") < TOLERANCE


def test_a_gguf_file_pools_as_its_metadata_says(own_model, tmp_path):
    metadata = {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.eos_token_id": 0}
    file = write_gguf(tiny_checkpoint("qwen3"), tmp_path / "model.gguf", "Q8_0", metadata)
    shutil.copy(write_dequantized(tiny_checkpoint("qwen3"), file, tmp_path / "plain") / "model.safetensors", own_model)
    assert_close(embed(file, engine={"attention_backend": "reference"}), expected_vectors(own_model))
    assert rounded_error(file, own_model) < TOLERANCE


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([], {}, "input is empty"),
        (["a", ""], {}, "input 1: it is empty"),
        (["a", 5], {}, "input 1: each input must be a text or a list of token ids"),
        ([5, 384], {}, "from 0 to 383"),
        ("\ud800", {}, "lone surrogate"),
        (None, {}, "input must be a text"),
        ([5] * 201, {}, "more than the limit of 200 tokens"),
        ("a", {"dimensions": 65}, "dimensions must be an integer from 1 to 64"),
        ("a", {"prompt_name": "passage"}, "choose from query, document"),
        ("a", {"truncate_prompt_tokens": 0}, "from 1 to 200"),
    ],
)
def test_a_bad_request_is_refused(llm, inputs, options, words):
    with pytest.raises(RequestError, match=words):
        llm.embed(inputs, **options)


def test_each_kind_of_model_refuses_the_other_job(llm):
    with pytest.raises(RequestError, match="is an embedding model, and cannot generate"):
        llm.generate("a")
    with pytest.raises(RequestError, match="generates text, and gives no embeddings"):
        embed(tiny_checkpoint("qwen3"))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("modules.json", lambda old: [*old, {"type": "own.Head"}], "modules Transformer, Pooling, Normalize, own.Head"),
        ("modules.json", lambda old: [old[0], old[1] | {"path": "gone"}], "gone/config.json is missing"),
        ("modules.json", lambda old: [old[0], old[1] | {"path": "../x"}], "outside the checkpoint"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode": "median"}, "median"),
        ("config_sentence_transformers.json", lambda old: old | {"default_prompt_name": "x"}, "no such prompt"),
        ("config.json", lambda old: old | {"is_causal": False}, "attends in both directions"),
        ("config.json", lambda old: old | {"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        ("config.json", lambda old: {"model_type": "roformer", "hidden_size": 48}, "use a decoder, or one of bert"),
    ],
)
def test_a_model_whose_vectors_would_be_wrong_is_refused(own_model, file, change, words):
    write_json(own_model / file, change(json.loads((own_model / file).read_text())))
    with pytest.raises(StartError, match=words):
        open_llm(own_model)
