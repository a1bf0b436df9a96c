"""This module finds which kind of structured output a request asks for."""

import json
from typing import Any, NamedTuple

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import MAX_GRAMMAR_BYTES, GrammarKind
from llm_engine.text.limits import check_count, check_depth, too_deep
from llm_engine.text.request import StructuredOutputs

PARAM = "structured_outputs"


class Structure(NamedTuple):
    """A structure is one kind of structured output, with its schema, regex, choices or grammar."""

    kind: GrammarKind
    value: Any


def chosen_structure(wanted: StructuredOutputs | None) -> Structure | None:
    """Return the one structure that `wanted` sets, or refuse it if it sets none or several."""
    if wanted is None:
        return None
    structures = (
        Structure("json_schema", _schema(wanted.json)),
        Structure("json_schema", {"type": "object"} if wanted.json_object else None),
        Structure("regex", wanted.regex),
        Structure("choice", wanted.choice),
        Structure("lark", wanted.grammar),
    )
    given = [structure for structure in structures if structure.value is not None]
    if len(given) != 1:
        message = f"{PARAM} needs exactly one of json, json_object, regex, choice and grammar"
        raise RequestError("invalid_request", message, PARAM)
    return given[0]


def _schema(schema: object) -> object:
    if isinstance(schema, str):
        check_count(len(schema), MAX_GRAMMAR_BYTES, "characters", PARAM)
        try:
            schema = json.loads(schema)
        except RecursionError:
            raise too_deep("schema") from None
        except ValueError as error:
            raise RequestError("invalid_request", f"the schema is not JSON: {error}", PARAM) from None
    check_depth(schema, "schema")
    return schema
