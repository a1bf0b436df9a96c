import numpy as np
import pytest

from clusterctl import LLM, RequestError, SamplingParams, StartError, StructuredOutputs, UsageError
from llm_engine.text.grammar.matcher import GrammarMatcher
from tests.support import reference
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=12)
PROMPTS = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (1, 16, 17, 300)]
QUESTION = [{"role": "user", "content": "why is the sky blue"}]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_checkpoint(), dtype="float32", num_blocks=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_checkpoint())


def test_a_batch_gives_the_tokens_of_transformers_in_order(llm):
    replies = llm.generate(PROMPTS, GREEDY)
    assert [reply.token_ids for reply in replies] == [reference.greedy(tiny_checkpoint(), ids, 12) for ids in PROMPTS]
    assert [reply.usage.prompt_tokens for reply in replies] == [1, 16, 17, 300]
    assert {(reply.finish_reason, reply.route) for reply in replies} == {("length", None)}


def test_a_chat_is_templated_as_transformers_does_it(llm, tokenizer):
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = reference.greedy(tiny_checkpoint(), ids, 12)
    (reply,) = llm.chat(QUESTION, GREEDY)
    assert (reply.token_ids, reply.text) == (expected, tokenizer.decode(expected))
    assert [each.token_ids for each in llm.chat([QUESTION, QUESTION], GREEDY)] == [expected, expected]


def test_prompt_and_output_logprobs_are_those_of_transformers(llm):
    (reply,) = llm.generate(PROMPTS[2], GREEDY, logprobs=2, prompt_logprobs=0)
    ids = PROMPTS[2] + reply.token_ids
    expected = reference.logprobs(tiny_checkpoint(), ids)[np.arange(len(ids) - 1), ids[1:]]
    first, *entries = reply.prompt_logprobs + reply.logprobs
    assert first.logprob is None
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-3)
    assert {len(entry.top) for entry in reply.logprobs} == {2}


def test_one_prompt_may_be_text_ids_or_an_array(llm, tokenizer):
    ids = tokenizer.encode("hello world")
    replies = [llm.generate(prompt, GREEDY) for prompt in ("hello world", ids, np.array(ids), np.array([ids]))]
    assert [[reply.token_ids for reply in batch] for batch in replies] == [[replies[0][0].token_ids]] * 4
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_params(llm):
    params = [SamplingParams(max_tokens=0), SamplingParams(max_tokens=3, n=2, ignore_eos=True)]
    none, two = llm.generate(["a", "b"], params)
    assert (none.token_ids, [len(sample.token_ids) for sample in two.samples]) == ([], [3, 3])
    assert two.usage.completion_tokens == 6
    with pytest.raises(RequestError, match="3 prompts and 2 SamplingParams"):
        llm.generate(["a", "b", "c"], params)


def test_a_stop_string_ends_its_own_prompt_only(llm):
    plain, other = llm.generate(PROMPTS[1:3], GREEDY)
    stop = plain.text[3:9]
    stopped, beside = llm.generate(PROMPTS[1:3], [SamplingParams(temperature=0, stop=stop), GREEDY])
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (plain.text.partition(stop)[0], "stop", stop)
    assert beside.token_ids == other.token_ids


def test_structured_output_is_enforced(llm):
    (reply,) = llm.generate("hello", n=4, seed=1, structured_outputs=StructuredOutputs(regex=r"\d{3}"))
    assert [(sample.text.isdigit(), len(sample.text)) for sample in reply.samples] == [(True, 3)] * 4


def test_a_bad_prompt_is_named_and_harms_no_later_batch(llm):
    with pytest.raises(RequestError, match=r"prompt 1: .*token id") as refusal:
        llm.generate([[5], [VOCAB_SIZE]], GREEDY)
    assert refusal.value.code == "invalid_request"
    with pytest.raises(RequestError, match="messages must be a list"):
        llm.chat("hello")
    assert llm.generate(PROMPTS[0], GREEDY)[0].token_ids == reference.greedy(tiny_checkpoint(), PROMPTS[0], 12)


def test_each_prompt_may_get_its_own_error(llm, monkeypatch):
    def fail_second_sample(matcher, sample, new_ids, next_mask=GrammarMatcher.next_mask):
        if sample == 1:
            raise RequestError("grammar_failed", "the grammar reached a dead end")
        return next_mask(matcher, sample, new_ids)

    monkeypatch.setattr(GrammarMatcher, "next_mask", fail_second_sample)
    dead_end = SamplingParams(n=3, structured_outputs=StructuredOutputs(regex=r"\d{9}"))
    bad_grammar = SamplingParams(structured_outputs=StructuredOutputs(regex="("))
    prompts, params = [[VOCAB_SIZE], [5], [5], PROMPTS[2]], [GREEDY, bad_grammar, dead_end, GREEDY]
    *errors, reply = llm.generate(prompts, params, return_exceptions=True)
    assert [error.code for error in errors] == ["invalid_request", "invalid_request", "grammar_failed"]
    assert reply.token_ids == reference.greedy(tiny_checkpoint(), PROMPTS[2], 12)
    error, reply = llm.chat([[{"role": "nobody"}], QUESTION], GREEDY, return_exceptions=True)
    assert (error.code, len(reply.token_ids)) == ("invalid_request", 12)
    with pytest.raises(RequestError):
        llm.generate(prompts[2:], params[2:])


def test_an_interrupted_batch_leaves_the_model_usable(llm, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rich.progress.Progress.update", interrupt)
        llm.generate(PROMPTS, n=2, max_tokens=1000)
    assert llm.generate(PROMPTS[3], GREEDY)[0].token_ids == reference.greedy(tiny_checkpoint(), PROMPTS[3], 12)


def test_progress_goes_to_standard_error_unless_turned_off(llm, capsys):
    llm.generate(PROMPTS, GREEDY)
    shown = capsys.readouterr()
    assert (shown.out, "4/4 samples, 48 tokens" in shown.err) == ("", True)
    llm.generate(PROMPTS, GREEDY, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("tp", r"use Cluster\(tp="),
        ("tensor_parallel_size", r"use Cluster\(tp="),
        ("decode_tp", r"use Cluster\(decode_tp="),
        ("max_num_batched_tokens", "its counterpart here is token_budget"),
        ("enable_prefix_caching", "its counterpart here is prefix_cache"),
        ("trust_remote_code", "leave it out"),
        ("max_model_length", "did you mean max_model_len"),
    ],
)
def test_an_option_that_it_lacks_is_refused_with_what_to_write(option, remedy):
    with pytest.raises(UsageError, match=f"LLM has no option '{option}'; .*{remedy}"):
        LLM(tiny_checkpoint(), **{option: 2})


def test_calls_take_the_keywords_of_vllm(llm, capsys):
    replies = llm.generate(prompts=PROMPTS[:2], sampling_params=[GREEDY, SamplingParams(max_tokens=0)], use_tqdm=False)
    assert [reply.token_ids for reply in replies] == [reference.greedy(tiny_checkpoint(), PROMPTS[0], 12), []]
    (reply,) = llm.chat(messages=QUESTION, sampling_params=GREEDY, use_tqdm=False, lora_request=None)
    assert (len(reply.token_ids), capsys.readouterr().err.count("samples")) == (12, 0)
    with pytest.raises(TypeError, match="'lora_request'; name the adapter as model"):
        llm.generate("a", lora_request="x")
    with pytest.raises(TypeError, match="give only one"):
        llm.generate("a", GREEDY, sampling_params=GREEDY)
    with pytest.raises(RequestError, match="one text or one list of token ids"):
        llm.generate({"prompt": "a"})


def test_an_answer_that_fails_its_whole_schema_is_an_error_of_its_own_prompt(llm):
    twice = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    params = [SamplingParams(n=2, structured_outputs={"json": twice | {"uniqueItems": each}}) for each in (False, True)]
    reply, error = llm.generate(["a", "b"], params, return_exceptions=True)
    assert (reply.text.replace(" ", ""), error.code) == ("[1,1]", "grammar_failed")
    with pytest.raises(RequestError, match=r"prompt 1: .*non-unique"):
        llm.generate(["a", "b"], params)


def test_a_bad_option_and_a_closed_model_say_so():
    with pytest.raises(StartError, match="must be one of"):
        LLM(tiny_checkpoint(), dtype="int4")
    llm = LLM(tiny_checkpoint(), dtype="float32", num_blocks=16, tensor_parallel_size=1)
    llm.close()
    llm.close()
    with pytest.raises(UsageError, match="closed"):
        llm.generate("hello")
