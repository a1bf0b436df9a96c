"""Real workers under settings that the shared clusters do not have."""

import gc
import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from router.dispatch.state import RequestState
from router.frontend.http.exchange import Exchange
from router.frontend.request import FrontendRequest
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint
from tests.support.doc_examples import run_examples
from tests.support.frontends import named_events, running_frontends
from tests.support.local_cluster import LocalCluster, random_prompt, wait_until
from tests.support.text_models import HERMES_TEMPLATE

pytestmark = pytest.mark.full_tiles  # The real model runs faster with them.


class GetWeather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Paris"]


@pytest.fixture(scope="module")
def with_tools():
    template = HERMES_TEMPLATE.replace("<think>", "").replace("</think>", "")  # This model does not reason.
    with (
        LocalCluster(SMOLLM2, num_blocks=128) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop, chat_template=template) as served,
    ):
        yield served


@pytest.mark.slow
def test_the_examples_of_the_docs_run(with_tools, tmp_path):
    address = {"http://127.0.0.1:8000": with_tools.url}
    pages = ("http", "tools", "responses", "messages")
    output = "".join(run_examples(f"docs/{page}.md", tmp_path, replace=address) for page in pages)
    for expected in ('"text_completion"', "data: [DONE]", "in_europe=", "cached_tokens=", "input_tokens="):
        assert expected in output
    assert re.search(r'get_weather {\s*"city": ?"(Oslo|Paris)"\s*}', output)


def test_a_second_turn_hits_the_cache_and_is_counted_in_every_api():
    def respond(**body):
        return served.http.post("/v1/responses", json={"max_output_tokens": 4, **body}).json()

    def message(*turns):
        body = {"max_tokens": 4, "messages": turns, "stream": True}
        return named_events(served.http.post("/v1/messages", json=body))[-2]["usage"]

    question, more = {"role": "user", "content": "Why is the sky blue? " * 15}, {"role": "user", "content": "Go on."}
    with (
        LocalCluster(tiny_checkpoint()) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop, chat_template=HERMES_TEMPLATE) as served,
    ):
        first = respond(input="What is the capital of France? " * 15)
        second = respond(input=[more], previous_response_id=first["id"])
        asked = message(question)
        again = message(question, {"role": "assistant", "content": "Air."}, more)
        metrics = served.http.get("/metrics").text
        block_size = cluster.config.layout.block_size
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - block_size > 0
    # The template ends the prompt with empty thinking, which it leaves out of an earlier turn.
    assert again["cache_read_input_tokens"] > asked["input_tokens"] - 2 * block_size > 0
    assert re.search(r"^\S*requests_total\S* 4\.0$", metrics, re.MULTILINE), metrics


@pytest.mark.slow
def test_a_tool_round_trip(with_tools):
    request = {"model": SMOLLM2, "tools": [openai.pydantic_function_tool(GetWeather)], "temperature": 0}
    talk = [{"role": "user", "content": "What is the weather in Paris?"}]
    named = {"type": "function", "function": {"name": "GetWeather"}}
    with openai.OpenAI(base_url=f"{with_tools.url}/v1", api_key="none", max_retries=0) as client:
        with client.chat.completions.stream(messages=talk, tool_choice=named, **request) as stream:
            (asked,) = stream.get_final_completion().choices
        (call,) = asked.message.tool_calls
        assert (asked.finish_reason, call.function.parsed_arguments) == ("tool_calls", GetWeather(city="Paris"))

        talk += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"}]
        request |= {"tool_choice": "none", "max_completion_tokens": 8}  # So small a model would call again.
        answer = client.chat.completions.create(messages=talk, extra_body={"return_token_ids": True}, **request)
    prompt = with_tools.http.post("/detokenize", json={"tokens": answer.prompt_token_ids}).json()["prompt"]
    assert json.dumps({"name": "GetWeather", "arguments": {"city": "Paris"}}) in prompt
    assert "<|im_start|>tool\nSunny, 21 degrees" in prompt
    assert answer.choices[0].message.content


def test_a_full_cluster_answers_429_stays_ready_and_recovers_when_its_clients_hang_up():
    body = {"prompt": "hello", "n": 8, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with (
        LocalCluster(tiny_checkpoint(), max_num_seqs=8, max_queued=0) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop) as served,
    ):
        with served.http.stream("POST", "/v1/completions", json=body) as running:
            refused = served.http.post("/v1/completions", json=body)
            assert (running.status_code, refused.status_code, refused.headers["retry-after"]) == (200, 429, "1")
            assert refused.json()["error"]["code"] == "overloaded"
            assert served.http.get("/ready").status_code == 200
        cluster.wait_until_at_rest()
        assert served.http.post("/v1/completions", json={"prompt": "hello"}).status_code == 200


def test_requests_that_are_answered_cancelled_or_refused_leave_nothing_for_the_garbage_collector():
    def left():
        return [each for each in gc.get_objects() if type(each) in (RequestState, FrontendRequest, Exchange)]

    body = {"prompt": random_prompt(60), "ignore_eos": True}
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        with (
            LocalCluster(tiny_checkpoint(), max_num_seqs=1, max_queued=0) as cluster,
            running_frontends(cluster.config, cluster.router, cluster.loop) as served,
        ):
            assert served.http.post("/v1/completions", json=body | {"max_tokens": 8}).status_code == 200
            cluster.wait_until_at_rest()
            with served.http.stream("POST", "/v1/completions", json=body | {"max_tokens": 1900, "stream": True}):
                assert served.http.post("/v1/completions", json=body).status_code == 429
                assert left()
            wait_until(lambda: not left())
    finally:
        gc.enable()
        gc.unfreeze()
