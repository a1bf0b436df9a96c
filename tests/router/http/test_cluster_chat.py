"""The `openai` package against real clusters."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    fields(name=SHORT, age={"type": "integer", "minimum": -5, "maximum": 120}),
    fields(flag={"type": "boolean"}, nothing={"type": "null"}),
    fields(inner=fields(deeper=fields(text=SHORT))),
    fields(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    fields(day={"type": "string", "format": "date"}),
    fields(**{'é "quoted" \\': {"const": "\N{SNOWMAN}\n"}}),
    fields(a=DIGIT, b=SHORT) | {"required": ["b"]},
    {"enum": ["red", 7, None, {"a": [1]}]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"anyOf": [fields(cat=DIGIT), fields(dog=SHORT)]},
    {"$ref": "#/$defs/node", "$defs": {"node": fields(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}},
]


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    country: str = pydantic.Field(max_length=20)
    in_europe: bool


@pytest.fixture
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(http, **body):
    body = {"messages": QUESTION, "temperature": 0, "return_token_ids": True} | body
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_real_model_answers_the_same_whole_and_streamed(client):
    request = {"model": SMOLLM2, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 40}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) == whole.usage.completion_tokens
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].choices[0].route["decode_worker"] == "decode-0"


def test_parse_fills_a_pydantic_model(client):
    answer = client.chat.completions.parse(
        model=SMOLLM2, messages=QUESTION, response_format=Capital, temperature=0, max_completion_tokens=80
    )
    assert answer.choices[0].message.parsed.city == "Paris"


def test_a_model_whose_template_has_no_tools_calls_them_in_the_general_format(client):
    tool = openai.pydantic_function_tool(Capital)
    answer = client.chat.completions.parse(
        model=SMOLLM2, messages=QUESTION, tools=[tool], tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    (call,) = answer.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


def test_max_completion_tokens_alone_limits_a_chat_that_equals_the_reference(tiny):
    answer = chat(tiny, max_completion_tokens=5, logprobs=True, top_logprobs=3)
    (choice,) = answer["choices"]
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint())
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    assert (answer["prompt_token_ids"], answer["usage"]["prompt_tokens"]) == (prompt, len(prompt))
    assert (choice["token_ids"], choice["finish_reason"]) == (reference.greedy(tiny_checkpoint(), prompt, 5), "length")
    rows = reference.logprobs(tiny_checkpoint(), prompt + choice["token_ids"])[-6:-1]
    for token, row in zip(choice["logprobs"]["content"], rows, strict=True):
        best = sorted(row, reverse=True)[:3]
        assert [top["logprob"] for top in token["top_logprobs"]] == pytest.approx(best, abs=1e-3)


def test_every_role_may_give_its_content_as_parts(tiny):
    def answer(content):
        messages = [{"role": role, "content": content} for role in ("system", "developer", "assistant", "user")]
        answer = chat(tiny, messages=messages, max_tokens=4)
        return answer["prompt_token_ids"], answer["choices"][0]["message"]

    assert answer([{"type": "text", "text": "hello"}, {"type": "text", "text": "world"}]) == answer("hello\nworld")


@pytest.mark.parametrize("place", range(len(SCHEMAS)))
def test_every_seeded_sample_that_stops_is_valid(tiny, place):
    """A random model knows no JSON, so whatever is valid here is the grammar's doing."""
    form = {"type": "json_schema", "json_schema": {"name": "sample", "schema": SCHEMAS[place]}}
    choices = chat(tiny, response_format=form, n=16, seed=place, temperature=1.5, max_tokens=100)["choices"]
    stopped = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(stopped) >= 8
    for text in stopped:
        jsonschema.validate(json.loads(text), SCHEMAS[place], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-c]{3}-\d\d"}}, r"[a-c]{3}-[0-9][0-9]"),
        ({"structured_outputs": {"choice": ["sky", "a|b", "é"]}}, r"sky|a\|b|é"),
        ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}, "logit_bias": {"11": 3}}, r"\(+\)+"),
        ({"structured_outputs": {"json": json.dumps(DIGIT)}}, r"-?[0-9]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}}, r"\{\}"),
    ],
)
def test_the_other_kinds_of_structure_are_enforced(tiny, body, pattern):
    for choice in chat(tiny, n=4, seed=1, temperature=1, max_tokens=200, **body)["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"
