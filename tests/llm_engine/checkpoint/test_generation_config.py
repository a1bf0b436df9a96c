"""An answer follows the checkpoint's generation config as one of Transformers' `generate` does."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from clusterctl import LLM, RequestError, StartError, StructuredOutputs
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.speculation.policy import StepCost
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Request, SamplingParams
from tests.support import reference
from tests.support.checkpoints import EOS_ID, VOCAB_SIZE, tiny_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.local_cluster import LocalCluster, Stream

pytestmark = pytest.mark.slow
PROMPT, LENGTH = [5, 80, 200, 17, 33, 80], 24
OPTIONS = {"device": "cpu", "dtype": "float32", "num_blocks": 64, "max_model_len": 128}


@pytest.fixture(scope="module")
def plain():
    """This is the greedy answer without any setting."""
    return reference.greedy(tiny_checkpoint(), PROMPT, LENGTH)


@pytest.fixture
def configured(tmp_path):
    def copy(**settings):
        folder = shutil.copytree(tiny_checkpoint(), tmp_path / "model", dirs_exist_ok=True)
        common = {"do_sample": False, "eos_token_id": EOS_ID, "max_new_tokens": LENGTH}
        (folder / "generation_config.json").write_text(json.dumps(common | settings))
        return folder

    return copy


def transformers_answer(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), tokenizer=tokenizer)[0, len(PROMPT) :].tolist()


def answer(model, **params):
    with LLM(model, **OPTIONS) as llm:
        return llm.generate(PROMPT, progress=False, **params)[0].token_ids


def plan(model):
    return plan_engine(EngineOptions(str(model), **OPTIONS))


EAGER_TO_END = {"sequence_bias": [[[EOS_ID], 99.0]]}
SETTINGS = {
    "max_new_tokens": lambda plain: {"max_new_tokens": 5},
    "min_new_tokens": lambda plain: {"min_new_tokens": 7, "min_length": 20} | EAGER_TO_END,
    "min_length": lambda plain: {"min_length": len(PROMPT) + 3} | EAGER_TO_END,
    "suppress_tokens": lambda plain: {"suppress_tokens": [*plain[2:9], VOCAB_SIZE, -1]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": list(range(3, VOCAB_SIZE - 1))},
    "bad_words_ids": lambda plain: {"bad_words_ids": [[PROMPT[-1], plain[0]], [plain[5]]]},
    "a later bad word": lambda plain: {"bad_words_ids": [plain[3:6], [7, plain[1]]]},
    "the end as a bad word": lambda plain: {"bad_words_ids": [[EOS_ID]]} | EAGER_TO_END,
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[2], 50], 30.0], [[50, 60], 30.0], [[60], -2.0]]},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 3, "sequence_bias": [[[80], 40.0], [[200], 30.0]]},
    "no repeated token": lambda plain: {"no_repeat_ngram_size": 1, "sequence_bias": [[[80], 40.0], [[90], 40.0]]},
    "stop_strings": lambda plain: {"stop_strings": "sky", "sequence_bias": [[[plain[3], sky_id()], 99.0]]},
}


def sky_id():
    [token_id] = AutoTokenizer.from_pretrained(tiny_checkpoint()).encode(" sky")
    return token_id


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_the_answer_of_transformers(configured, plain, name):
    folder = configured(**SETTINGS[name](plain))
    assert answer(folder) == transformers_answer(folder) != plain


def test_a_checkpoint_without_the_file_has_its_settings_in_its_config(configured, plain):
    folder = configured()
    (folder / "generation_config.json").unlink()
    settings = json.loads((folder / "config.json").read_text()) | {"suppress_tokens": plain[:1]}
    (folder / "config.json").write_text(json.dumps(settings))
    assert plan(folder).token_rules.barred == ((plain[0],),)


def test_a_gguf_file_suppresses_tokens_too(tmp_path, configured, plain):
    path = write_gguf(tiny_checkpoint(), tmp_path / "a.gguf", metadata={"tokenizer.ggml.suppress_tokens": plain[2:9]})
    assert answer(path, temperature=0, max_tokens=LENGTH) == transformers_answer(configured(suppress_tokens=plain[2:9]))


def test_no_bias_temperature_or_grammar_brings_back_a_suppressed_token(configured):
    a, b = AutoTokenizer.from_pretrained(tiny_checkpoint()).convert_tokens_to_ids(["a", "b"])
    folder = configured(suppress_tokens=[a, *range(200, VOCAB_SIZE)], begin_suppress_tokens=[b], no_repeat_ngram_size=2)
    with LLM(folder, **OPTIONS) as llm:

        def generate(**params):
            return llm.generate(PROMPT, progress=False, seed=0, logit_bias={a: 100}, **params)[0]

        drawn = generate(temperature=100, max_tokens=100, ignore_eos=True).token_ids
        assert len(drawn) == 100 and a not in drawn and max(drawn) < 200
        # The other rules give way where the grammar leaves no choice.
        assert generate(temperature=1, structured_outputs=StructuredOutputs(regex="[ab]{5}")).text == "bbbbb"
        with pytest.raises(RequestError, match="only tokens that the model's generation config bars"):
            generate(structured_outputs=StructuredOutputs(regex="ba"))


def test_the_rules_hold_across_a_hand_off_and_against_drafts(configured, plain, monkeypatch):
    monkeypatch.setattr(StepCost, "growth", lambda self, rows: 1.001)  # so that drafts pay on a tiny model
    folder = configured(suppress_tokens=[plain[12]], bad_words_ids=[plain[16:18]], no_repeat_ngram_size=2)
    expected = transformers_answer(folder)
    assert expected[:12] == plain[:12]
    with LocalCluster(folder, speculate="ngram", **OPTIONS) as cluster:
        request = TextProcessor(cluster.config).prepare(Request(PROMPT, SamplingParams())).engine_request
        stream = Stream(cluster, replace(request, id="a", prediction_token_ids=tuple(plain))).result()
    assert stream.token_ids == expected
    assert stream.route.disaggregated and stream.route.drafted_tokens > stream.route.accepted_tokens > 0


def test_a_request_overrides_the_lengths_and_the_stop_strings(configured):
    text = TextProcessor(plan(configured(min_new_tokens=7, stop_strings=["sky"])))

    def limits(**params):
        prepared = text.prepare(Request(PROMPT, SamplingParams(**params)))
        return prepared.engine_request.sampling.min_tokens, prepared.engine_request.sampling.max_tokens, prepared.stops

    assert limits(max_tokens=3, stop="blue") == (3, 3, ("blue", "sky"))
    assert limits(min_tokens=50, ignore_eos=True) == (50, 50, ())
    assert limits(structured_outputs=StructuredOutputs(choice=["sky"])) == (0, LENGTH, ())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"suppress_tokens": ["a"]}, "suppress_tokens"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"sequence_bias": [[[3], float("nan")]]}, "not a number"),
        ({"suppress_tokens": list(range(VOCAB_SIZE))}, "bar every token"),
    ],
)
def test_a_wrong_setting_is_refused_at_start(configured, settings, words):
    with pytest.raises(StartError, match=words):
        plan(configured(**settings))


def test_only_a_way_of_decoding_that_is_asked_for_is_named_as_missing(configured):
    config = plan(configured(num_beams=4, typical_p=1.0, eta_cutoff=0.0, suppress_tokens=[], bad_words_ids=None))
    assert config.notes == ("The sampler has no num_beams, which the model's generation config sets.",)
    assert config.token_rules is None
