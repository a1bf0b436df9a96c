"""Every way in makes the same request of the same options, and knows every declared parameter."""

import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from shutil import copytree

import pytest
from clusterctl_api.v1 import inference_pb2 as pb

from clusterctl import Client, RequestError, SamplingParams, StructuredOutputs
from clusterctl.sdk.requests import chat_request, prompt_request
from llm_engine.spec.sampling import Sampling
from llm_engine.text import messages
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import PARAMETERS, Chat
from tests.support.frontends import scripted_frontends
from tests.support.text_models import CLOCK, HERMES_TEMPLATE, WEATHER, smollm2_config

END = 2
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
CONVERSATION = [
    {"role": "system", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
    {"role": "user", "content": "Weather in Oslo?", "name": "someone"},
    {
        "role": "assistant",
        "reasoning_content": "Look it up.",
        "tool_calls": [{"id": "c", "function": {"name": "get_weather", "arguments": '{"b":1}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "Rain"},
]
# This template also shows the fields that chat templates seldom read.
TEMPLATE = "{{ messages | tojson }}{{ reasoning_effort }}" + HERMES_TEMPLATE
# A parameter that is neither a number nor a switch needs an example here.
EXAMPLES = {
    "logit_bias": {7: 0.1},
    "stop": ["halt"],
    "stop_token_ids": [9],
    "structured_outputs": {"regex": "a+"},
}


def names(record):
    return set(getattr(record, "__struct_fields__", None) or (field.name for field in fields(record)))


def example(parameter):
    """Return a valid value that is not the default."""
    if parameter.range:
        return 3 if parameter.type is int else (parameter.range.lowest + 3 * parameter.range.highest) / 4
    return not parameter.default if parameter.type is bool else EXAMPLES[parameter.name]


@pytest.fixture(scope="module")
def served():
    with scripted_frontends(smollm2_config(), chat_template=TEMPLATE) as served:
        served.dispatcher.script = [END] * 16
        yield served


@pytest.fixture(scope="module")
def ways(served):
    """Each way sends a prompt or a conversation, and returns what the text processor made of it."""
    made, prepare = [], TextProcessor.prepare

    def recording(self, request, **keywords):
        made.append(prepare(self, request, **keywords))
        return made[-1]

    def http(prompt, **options):
        path, field = ("completions", "prompt") if isinstance(prompt, str) else ("chat/completions", "messages")
        answer = served.http.post(f"/v1/{path}", json={field: prompt, **options})
        if error := answer.json().get("error"):
            raise RequestError(error["code"], error["message"], error["param"])
        return made.pop()

    def grpc(prompt, **options):
        (client.generate if isinstance(prompt, str) else client.chat)(prompt, **options)
        return made.pop()

    def offline(prompt, **options):
        """`LLM` builds its requests with these two functions."""
        return prepare(text, (prompt_request if isinstance(prompt, str) else chat_request)(prompt, None, options))

    text = TextProcessor(smollm2_config(), TEMPLATE)
    with pytest.MonkeyPatch.context() as patch, Client(f"127.0.0.1:{served.frontends.grpc_port}") as client:
        patch.setattr(TextProcessor, "prepare", recording)
        yield http, grpc, offline


def outcome(way, prompt, **options):
    """Return all that the engine and the detokenizer are given."""
    made = way(prompt, **{"seed": -5, "max_tokens": 9} | options)
    return replace(made, request=None), made.request.params.include_stop_str_in_output


def test_the_proto_and_the_openapi_document_have_every_declared_field(served):
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == set(PARAMETERS) == names(SamplingParams)
    schemas = served.http.get("/openapi.json").json()["components"]["schemas"]
    for body in ("CompletionRequest", "ChatRequest"):
        assert set(schemas[body]["properties"]) >= set(PARAMETERS)
    assert {"type": "number", "minimum": 0, "maximum": 100} in schemas[body]["properties"]["temperature"]["anyOf"]
    assert set(schemas["Structure"]["properties"]) == names(StructuredOutputs)

    def in_proto(message):
        return {name.removesuffix("_json").removesuffix("_schema") for name in message.DESCRIPTOR.fields_by_name}

    assert in_proto(pb.StructuredOutputs) == names(StructuredOutputs)
    assert in_proto(pb.Tool) == names(messages.Function)
    other_spellings = {"reasoning_content", "refusal", "function_call"}
    assert in_proto(pb.Message) == names(messages.Message) - other_spellings | {"parts"}  # a list as `content`
    assert in_proto(pb.Chat) == names(Chat) - {"files", "part_params"} | {"tool_name"}  # Its parts hold the files.


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_parameter_has_the_same_effect_by_every_way(ways, name):
    first, *others = (outcome(way, "Hello", **{name: example(PARAMETERS[name])}) for way in ways)
    assert others == [first, first]
    assert (first == outcome(ways[0], "Hello")) == (name == "thinking_token_budget")  # Only a chat has reasoning.


@pytest.mark.parametrize("name", [name for name, parameter in PARAMETERS.items() if parameter.range])
def test_a_number_outside_its_range_is_refused_by_name_by_every_way(ways, name):
    bounds = PARAMETERS[name].range
    for way in ways:
        for value in (bounds.lowest - 1 - (name == "max_tokens"), bounds.highest + 1):  # HTTP takes -1 as no limit.
            with pytest.raises(RequestError) as refusal:
                way("Hello", **{name: value})
            assert (refusal.value.code, refusal.value.param) == ("invalid_request", name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0, "top_p": None},
        {"cache_salt": "tenant", "priority": -3, "add_special_tokens": True, "reasoning_effort": "low"},
        {"seed": 2**64 - 7},
        {"prediction": {"type": "content", "content": [{"type": "text", "text": "It is sunny."}]}},
        {"structured_outputs": {"json": WEATHER["function"]["parameters"]}, "stop_token_ids": [END]},
        {"structured_outputs": {"json_object": True}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"grammar": 'start: "a"+'}},
        {"tools": [WEATHER, CLOCK], "chat_template_kwargs": {"enable_thinking": False}},
        {"tools": [STRICT, CLOCK]},
        {"tools": [WEATHER, CLOCK], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [WEATHER, CLOCK], "tool_choice": CLOCK},
        {"continue_final_message": True, "add_generation_prompt": False},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_chat_is_the_same_request_by_every_way(ways, options):
    first, *others = (outcome(way, CONVERSATION, **options) for way in ways)
    assert others == [first, first]


def test_a_new_parameter_needs_only_its_two_declarations_to_reach_the_sampler(tmp_path):
    copytree(Path(sys.modules[Sampling.__module__].__file__).parents[1], tmp_path / "llm_engine")
    for file, line in (
        ("text/request.py", "    typical_p: Annotated[float | None, Range(0, 1, default=1.0)] = None\n"),
        ("spec/sampling.py", "    typical_p: float = 1.0\n"),
    ):
        path = tmp_path / "llm_engine" / file
        path.write_text(path.read_text().replace("    min_p:", line + "    min_p:"))
    program = """
from types import SimpleNamespace
from llm_engine.text.params import resolve_sampling
from clusterctl.sdk.requests import prompt_request
from router.frontend.http.body import parse_body
from router.frontend.http.openai.completions import CompletionRequest

config = SimpleNamespace(sampling_defaults={}, vocab_size=9, max_model_len=99, eos_token_ids=(), token_rules=None)
[over_http] = parse_body(b'{"prompt": "a", "typical_p": 0.25}', CompletionRequest).requests()
for request in (over_http, prompt_request("a", None, {"typical_p": 0.5}), prompt_request("a", None, {})):
    print(resolve_sampling(request.params, config, 1, None).typical_p)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["0.25", "0.5", "1.0"]
