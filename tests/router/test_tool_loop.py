"""A model that was trained to call tools chooses a call in its own format, and answers from the result, in each API."""

import json
from dataclasses import asdict

import pytest
from anthropic import Anthropic
from openai import OpenAI

from clusterctl import Client
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster

MODEL = "ibm-granite/granite-4.0-350m"
NAME, DESCRIPTION = "get_temperature", "The temperature in a city now"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
ASKED = [{"role": "user", "content": "How warm is it in Oslo?"}]
RESULT = '{"celsius": 17}'

pytestmark = [pytest.mark.slow, pytest.mark.full_tiles]


@pytest.fixture(scope="module")
def served():
    options = {"dtype": "float32", "max_model_len": 1024, "num_blocks": 256, "threads": 2, "prefill": 0}
    with (
        LocalCluster(MODEL, **options) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop) as frontends,
    ):
        yield frontends


def through_chat(served):
    chat = OpenAI(base_url=f"{served.url}/v1", api_key="unused").chat.completions
    request = {
        "model": MODEL,
        "tools": [{"type": "function", "function": FUNCTION}],
        "temperature": 0,
        "max_tokens": 40,
    }
    called = chat.create(messages=ASKED, **request).choices[0].message
    (call,) = called.tool_calls
    talk = [*ASKED, called, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = chat.create(messages=talk, stream=True, **request)
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return call.function.name, json.loads(call.function.arguments), answer


def through_responses(served):
    responses = OpenAI(base_url=f"{served.url}/v1", api_key="unused").responses
    request = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}], "temperature": 0, "max_output_tokens": 40}
    with responses.stream(input=ASKED, **request) as stream:
        called = stream.get_final_response()
    (call,) = called.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = responses.create(input=[result], previous_response_id=called.id, **request)
    return call.name, json.loads(call.arguments), answer.output_text


def through_messages(served):
    messages = Anthropic(base_url=served.url, api_key="unused").messages
    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}
    request = {"model": MODEL, "tools": [tool], "max_tokens": 40, "extra_body": {"temperature": 0}}
    with messages.stream(messages=ASKED, **request) as stream:
        (call,) = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    talk = [*ASKED, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return call.name, call.input, messages.create(messages=talk, **request).content[0].text


def through_grpc(served):
    request = {"tools": [{"type": "function", "function": FUNCTION}], "temperature": 0, "max_tokens": 40}
    with Client(f"127.0.0.1:{served.frontends.grpc_port}") as client:
        (call,) = client.chat(ASKED, **request).tool_calls
        called = {"role": "assistant", "tool_calls": [{"id": call.id, "function": asdict(call)}]}
        talk = [*ASKED, called, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        return call.name, json.loads(call.arguments), client.chat(talk, **request).text


@pytest.mark.parametrize("loop", [through_chat, through_responses, through_messages, through_grpc])
def test_the_model_calls_the_tool_and_answers_from_its_result(served, loop):
    name, arguments, answer = loop(served)
    assert (name, arguments) == (NAME, {"city": "Oslo"})
    assert "17" in answer and "tool_call" not in answer
