import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
from typing import Literal

import pydantic
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import build_grammar
from llm_engine.text.grammar.matcher import GrammarMatcher
from llm_engine.text.grammar.schema import note_relaxed
from tests.llm_engine.text.families import EOS, Model
from tests.support.text_models import allowed_ids

Color = enum.StrEnum("Color", ["red", "blue"])
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("schema"), "spelled")


def takes(model, schema, value):
    try:
        return EOS in allowed_ids(
            GrammarMatcher(model.compiler, build_grammar("json_schema", schema)), model.tokens(json.dumps(value))
        )
    except RequestError:
        return False


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(set[int]), [1, 2], ["a"]),
        (of(tuple[int, str]), [1, "a"], [1]),
        (of(dict[Color, int]), {"blue": 1}, {"green": 1}),
        (of(dict[Literal["a", "b"], int]), {"a": 1}, {"a": "b"}),
        (of(decimal.Decimal), "1.5", []),
        (of(pathlib.Path), "/a", 1),
        (of(bytes), "a", 1),
        (of(ipaddress.IPv4Network), "10.0.0.0/8", 1),
        (of(datetime.timedelta), "P1D", "soon"),
        (of(pydantic.UUID4), "12345678-1234-4234-8234-123456789abc", "12345678-1234-1234-8234-123456789abc"),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
            {"a": 1},
            {"a": "b"},
        ),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a@b.org", "a"),
        ({"type": "string", "pattern": r"^(a)\1$"}, "aa", 1),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1.5, "a"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "integer", "not": {"const": 1}}, 2, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"type": "array", "items": [{"type": "null"}], "additionalItems": False}, [None], [1]),
        ({"properties": {"title": {"const": {"not": 1}}}, "required": ["title"]}, {"title": {"not": 1}}, {"title": {}}),
    ],
)
def test_what_pydantic_and_zod_write_is_served_and_keeps_its_shape(model, schema, good, bad):
    assert (takes(model, schema, good), takes(model, schema, bad)) == (True, False)


def test_a_relaxed_keyword_is_logged_once_and_without_the_users_text(caplog):
    note_relaxed.cache_clear()
    for name in ("colour", "flavour"):
        build_grammar("json_schema", {"type": "string", "format": name})
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["format"]


@pytest.mark.parametrize(
    "number", [{"type": "integer"}, {"type": "number"}, {"type": "number", "minimum": 0, "maximum": 1}, {}]
)
def test_a_model_that_loves_digits_still_closes_its_object(model, number):
    schema = {"type": "object", "properties": {"a": number}, "required": ["a"], "additionalProperties": False}
    digits, chance = set(model.tokens("0123456789")), random.Random(0)
    for _ in range(5):
        matcher, output = GrammarMatcher(model.compiler, build_grammar("json_schema", schema)), []
        while len(output) < 70 and EOS not in (allowed := allowed_ids(matcher, output[-1:])):
            output.append(chance.choice(sorted(digits.intersection(allowed)) or allowed))
        assert isinstance(json.loads(model.text["hermes"].detokenize(output))["a"], int | float)


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": "string", "pattern": r"^\d+$"}])
def test_the_digits_of_a_string_are_not_bounded(model, schema):
    output = model.tokens('"' + "1" * 50)
    assert output[-1] in allowed_ids(GrammarMatcher(model.compiler, build_grammar("json_schema", schema)), output)
