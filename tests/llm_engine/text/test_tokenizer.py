import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Request, SamplingParams
from llm_engine.text.tokenizer import prepare_tokenizer
from tests.support.text_models import read_tokens, sentencepiece_config, smollm2_config

quick = settings(max_examples=100, derandomize=True, deadline=None)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tmp_path_factory):
    """Our processor and Transformers' tokenizer of one checkpoint."""
    config = smollm2_config()
    if request.param == "sentencepiece":
        config = sentencepiece_config(tmp_path_factory.mktemp("sentencepiece"))
    return TextProcessor(config), AutoTokenizer.from_pretrained(config.folder)


@quick
@given(st.text(), st.booleans())
def test_ids_and_their_text_equal_those_of_transformers(pair, text, add_special_tokens):
    ours, theirs = pair
    ids = ours.tokenize(text, add_special_tokens)
    assert ids == theirs(text, add_special_tokens=add_special_tokens).input_ids
    assert ours.detokenize(ids) == theirs.decode(ids)


@quick
@given(st.text(min_size=1))
def test_streamed_text_continues_the_prompt_as_transformers_decodes_it(pair, text):
    ours, theirs = pair
    prompt, output = theirs("once").input_ids, theirs(text + ".", add_special_tokens=False).input_ids
    choice, deltas = read_tokens(ours, Request(prompt), output)
    assert "once" + choice.text == theirs.decode(prompt + output, skip_special_tokens=True)
    assert len(deltas) == len(output)


@quick
@given(st.lists(st.integers(0, 270) | st.integers(0, 49151), min_size=1, max_size=30))
def test_any_tokens_stream_to_their_whole_text_even_with_broken_characters(byte_level, output):
    ours, theirs = byte_level
    choice, _ = read_tokens(ours, Request("a", SamplingParams(ignore_eos=True)), output)
    assert choice.text == theirs.decode(output, skip_special_tokens=True)


@pytest.fixture(scope="module")
def byte_level():
    return TextProcessor(smollm2_config()), AutoTokenizer.from_pretrained(smollm2_config().folder)


def test_a_character_comes_with_the_token_that_completes_it(tmp_path):
    text = TextProcessor(sentencepiece_config(tmp_path))
    output = [3 + byte for byte in "\N{SNOWMAN}!".encode()]
    assert [delta.text for delta in read_tokens(text, Request("a"), output)[1]] == ["", "", "\N{SNOWMAN}", "!"]
    assert text.tokenizer.token_text(output[0]) == "bytes:\\xe2"


def test_an_id_that_only_the_model_has_is_a_token_without_text(tmp_path):
    config = sentencepiece_config(tmp_path)
    text, last = TextProcessor(config), config.vocab_size - 1
    choice, _ = read_tokens(text, Request([last]), [3 + ord("A"), last, 3 + ord("B")])
    assert (choice.text, len(choice.tokens), text.detokenize([last])) == ("AB", 3, "")


def test_a_token_that_only_the_tokenizer_has_is_refused(tmp_path):
    config = sentencepiece_config(tmp_path, markers=["<image>"])
    text = TextProcessor(replace(config, vocab_size=config.vocab_size - 10))
    with pytest.raises(RequestError, match="no embedding for the token '<image>'"):
        text.prepare(Request("see <image>"))


def test_the_router_loads_a_prepared_tokenizer_without_torch_or_transformers():
    prepare_tokenizer(smollm2_config())
    program = (
        "import sys, msgspec, router.frontend.server\n"
        "from llm_engine.config import EngineConfig\n"
        "from llm_engine.text.processor import TextProcessor\n"
        "from llm_engine.text.request import Chat\n"
        "text = TextProcessor(msgspec.json.decode(sys.argv[1], type=EngineConfig))\n"
        "assert text.tokenize(Chat([{'role': 'user', 'content': 'hi'}]))\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
    )
    subprocess.run([sys.executable, "-c", program, msgspec.json.encode(smollm2_config())], check=True)


def test_the_cache_follows_edited_files_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / "cache"))
    assert prepare_tokenizer(sentencepiece_config(tmp_path, "one")).chat_templates == {"default": "one"}
    config = sentencepiece_config(tmp_path, "two")
    assert prepare_tokenizer(config).chat_templates == {"default": "two"}
    for path in (tmp_path / "cache" / "tokenizers").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert prepare_tokenizer(config).chat_templates == {"default": "two"}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_checkpoint_without_tokenizer_files_is_refused_at_start(tmp_path, model_type):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(StartError, match=r"tokenizer\.json"):
        prepare_tokenizer(replace(smollm2_config(), folder=str(tmp_path)))
