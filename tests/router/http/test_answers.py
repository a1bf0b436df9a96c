"""The shapes of answers, as the `openai` package reads them."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token
from tests.support.frontends import events
from tests.support.text_models import CLOCK, WEATHER

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of completions
HELLO = [{"role": "user", "content": "hello"}]
CALLS = (
    "<think>\nI need data.</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call><|im_end|>'
)


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def say(scripted, text):
    ids = scripted.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    scripted.dispatcher.script = [Token(token_id, -0.5, ((token_id, -0.5), (7, float("-inf")))) for token_id in ids]
    return ids


def test_answers_pass_the_validation_of_openais_own_records(scripted):
    say(scripted, CALLS)
    chat = {"messages": HELLO, "tools": [WEATHER, CLOCK], "n": 2, "logprobs": True, "top_logprobs": 2}
    ChatCompletion.model_validate_json(scripted.http.post("/v1/chat/completions", json=chat).text, strict=True)
    streamed = chat | {"stream": True, "stream_options": {"include_usage": True}}
    for event in events(scripted.http.post("/v1/chat/completions", json=streamed)):
        ChatCompletionChunk.model_validate(event, strict=True)
    completion = scripted.http.post("/v1/completions", json={"prompt": ["a", "b"], "logprobs": 2})
    assert len(Completion.model_validate_json(completion.text, strict=True).choices) == 2


def test_reasoning_text_and_calls_come_apart_whole_and_streamed(scripted, client):
    ids = say(scripted, CALLS)
    request = {"model": "second", "messages": HELLO, "tools": [WEATHER, CLOCK]}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_completion()
    assert kinds.count("chunk") == len(ids)
    assert kinds.count("tool_calls.function.arguments.delta") > 5
    for answer in (whole, streamed):
        (choice,) = answer.choices
        message = choice.message
        assert (message.role, message.reasoning, message.content) == ("assistant", "I need data.", "One moment.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("get_weather", {"city": "Zürich"}), ("get_time", {})]
        assert (choice.finish_reason, answer.model) == ("tool_calls", "second")


@pytest.mark.parametrize(("max_tokens", "stop"), [(None, []), (None, ["two"]), (5, [])])
def test_reasoning_tokens_count_the_reasoning_of_every_choice_whole_and_streamed(scripted, client, max_tokens, stop):
    thought = len(say(scripted, "<think>\nI need data."))
    say(scripted, "<think>\nI need data.\n</think>\n\none two three<|im_end|>")
    request = {"model": "second", "messages": HELLO, "n": 2, "max_tokens": max_tokens, "stop": stop}
    *_, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for usage in (client.chat.completions.create(**request).usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2 * (max_tokens or thought + 1)


def test_a_token_without_text_is_still_an_event_and_logprobs_carry_its_bytes(scripted):
    ids = say(scripted, "\N{OTTER}!<|im_end|>")
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    choices = [event["choices"][0] for event in events(scripted.http.post("/v1/chat/completions", json=body))]
    assert [choice["token_ids"] for choice in choices] == [[token_id] for token_id in ids]
    assert [choice["delta"]["content"] for choice in choices] == [*[""] * (len(ids) - 3), "\N{OTTER}", "!", ""]
    assert ["route" in choice for choice in choices] == [False] * (len(ids) - 1) + [True]
    scored = [choice["logprobs"]["content"][0] for choice in choices]
    assert b"".join(bytes(token["bytes"]) for token in scored).decode() == "\N{OTTER}!<|im_end|>"
    assert [top["logprob"] for top in scored[0]["top_logprobs"]] == [-0.5, -9999]


def test_text_offsets_point_into_the_text(scripted):
    say(scripted, "é one<|im_start|> two<|im_end|>")
    (choice,) = scripted.http.post("/v1/completions", json={"prompt": "a", "logprobs": 0}).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é one two", [0, 1, 5, 5, 9])


def test_a_stop_string_stops_its_sample_in_the_engine(scripted, client):
    say(scripted, "one two three four")
    answer = client.completions.create(model="second", prompt="count", n=2, stop=" three")
    assert [(choice.text, choice.stop_reason) for choice in answer.choices] == [("one two", " three")] * 2
    assert (scripted.dispatcher.stopped, answer.usage.completion_tokens) == ([0, 1], 6)


def test_usage_can_come_with_every_event(scripted):
    say(scripted, "one two<|im_end|>")
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    streamed = events(scripted.http.post("/v1/completions", json=body))
    assert [event["usage"]["completion_tokens"] for event in streamed] == [1, 2, 3, 3]


def test_the_client_raises_the_error_that_ends_a_stream(scripted, client):
    scripted.dispatcher.script = [827, RequestError("deadline_exceeded", "too late")]
    stream = client.completions.create(model="second", prompt="a", stream=True)
    assert next(stream).choices[0].text == " two"
    with pytest.raises(openai.APIError, match="too late") as failure:
        next(stream)
    assert failure.value.code == "deadline_exceeded"


def test_the_model_goes_by_its_served_names(client):
    assert [model.id for model in client.models.list()] == ["org/first", "second"]
    assert client.models.retrieve("org/first").max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match="org/first"):
        client.models.retrieve("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_tokenize_gives_the_ids_that_a_chat_would_run(scripted):
    scripted.dispatcher.script = [2]
    chat = {"messages": HELLO, "tools": [CLOCK], "chat_template_kwargs": {"enable_thinking": False}}
    scripted.http.post("/v1/chat/completions", json=chat).raise_for_status()
    tokenized = scripted.http.post("/tokenize", json=chat | {"return_token_strs": True}).json()
    assert tokenized["tokens"] == scripted.dispatcher.jobs[0].prompt_token_ids
    text = scripted.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json()["prompt"]
    assert text == "".join(tokenized["token_strs"])
    assert text.endswith("<|im_start|>assistant\n<think></think>")
    assert scripted.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert scripted.http.post("/tokenize", json={}).status_code == 400
