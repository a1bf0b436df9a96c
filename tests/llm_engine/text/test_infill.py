from dataclasses import replace

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from llm_engine.spec.errors import RequestError
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams
from tests.llm_engine.text.families import ASK
from tests.support.text_models import read_tokens, sentencepiece_config, smollm2_config

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return TextProcessor(sentencepiece_config(tmp_path_factory.mktemp("coder"), "{{ messages }}", MARKERS))


def prompt_ids(text, *request, **options):
    return text.prepare(Request(*request, **options)).engine_request.prompt_token_ids


@pytest.mark.slow
def test_granites_prompt_is_the_one_that_transformers_makes_of_its_documented_form():
    folder = snapshot_download("ibm-granite/granite-4.0-350m", allow_patterns=["*token*", "*.jinja"])
    theirs = AutoTokenizer.from_pretrained(folder)
    ours = TextProcessor(replace(smollm2_config(), folder=folder, vocab_size=len(theirs)))
    for prefix, suffix in (("def add(a, b):\n   ", "\n\nprint(add(1, 2))"), ("", " = 1")):
        expected = theirs(f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>").input_ids
        assert prompt_ids(ours, prefix, suffix=suffix) == expected
        assert prompt_ids(ours, theirs(prefix).input_ids, suffix=suffix) == expected


def test_sentencepiece_adds_one_bos_and_no_space_before_the_suffix(coder):
    spelled = b"".join(map(coder.tokenizer.token_bytes, prompt_ids(coder, "a", suffix="b c")))
    assert spelled == b"<s><|fim_prefix|> a<|fim_suffix|>b c<|fim_middle|>"


def test_codestral_reads_the_suffix_first(tmp_path):
    text = TextProcessor(sentencepiece_config(tmp_path, markers=["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]))
    assert b"".join(map(text.tokenizer.token_bytes, prompt_ids(text, "a", suffix="b"))) == b"<s>[SUFFIX]b[PREFIX] a"


def test_the_middle_ends_where_the_model_begins_another_file(coder):
    written = [*coder.tokenize("x", False), coder.tokenizer.token_id("<|file_sep|>"), *coder.tokenize("y z", False)]
    middle, _ = read_tokens(coder, Request("a", suffix="b"), written)
    plain, _ = read_tokens(coder, Request("a"), written)
    assert (middle.text, middle.finish_reason, plain.text) == (" x", "stop", " x y z")


def test_a_suffix_is_refused_without_the_tokens_in_a_chat_and_past_the_context(coder):
    for text, request, code in (
        (TextProcessor(smollm2_config()), Request("a", suffix="b"), "invalid_request"),
        (coder, Request(Chat(ASK), suffix="b"), "invalid_request"),
        (coder, Request("a " * 5000, SamplingParams(max_tokens=1), suffix="b " * 5000), "context_length_exceeded"),
    ):
        with pytest.raises(RequestError) as refusal:
            text.prepare(request)
        assert refusal.value.code == code
