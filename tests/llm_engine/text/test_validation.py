"""A finished answer is held to its whole schema, as schemas are written in practice."""

import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import ANSWER, whole_schema
from llm_engine.text.grammar.validation import validate
from llm_engine.text.result import FinishedJson


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, "[1, 2]", "[1, 1.0]"),
        ({"not": {"const": 1, "description": None}}, "2", "1"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", "1"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b", "b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
        ({"contains": {"const": 1}, "maxContains": 1}, "[1, 2]", "[1, 1]"),
        ({"dependencies": {"a": ["b"]}}, "{}", '{"a": 1}'),
        ({"properties": {"title": {"type": "null"}}, "unevaluatedProperties": False}, '{"title": null}', '{"a": 1}'),
        ({"items": [{"type": "null"}], "uniqueItems": True}, "[null, 1]", "[null, null]"),
        ({"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"maximum": 2**64}, str(2**64), "1e999"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "colour"}, '"red"', "NaN"),
        ({"pattern": r"^(?!.*\.\.)\p{L}[a-z.]*$"}, '"é.a"', '"é..a"'),
        ({"pattern": r"^[\w-.]+\Z"}, '"a-b.c"', '"a b"'),
        ({"not": {"pattern": "^a"}}, '"b"', '"a"'),
        ({"type": "string"}, '"a"', r'"\ud83d"'),
    ],
)
def test_every_keyword_holds(schema, good, bad):
    validate(FinishedJson(ANSWER, good), whole_schema(schema))
    with pytest.raises(RequestError) as failure:
        validate(FinishedJson(ANSWER, bad), whole_schema(schema))
    assert failure.value.code == "grammar_failed"
