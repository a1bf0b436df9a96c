"""This module writes a schema, a regex, a choice or a Lark grammar in llguidance's format."""

import json
from typing import Any, Literal

import msgspec

from llm_engine.spec.errors import RequestError

GrammarKind = Literal["json_object", "json_schema", "regex", "choice", "lark"]

MAX_GRAMMAR_BYTES = 128 * 1024

# These replace any options in the schema, which could otherwise ask for keywords to be ignored.
# With free whitespace, a small model pads its answer until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def build_grammar(kind: GrammarKind, value: Any) -> str:
    """Return a grammar. `value` is a schema or its text, a regex, a list of strings or a Lark grammar."""
    if kind == "json_object":
        kind, value = "json_schema", {"type": "object"}
    _check_text(kind, value)
    if kind == "json_schema":
        return _encode({"json_schema": _with_options(value)})
    if kind == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(choice, str) for choice in value)):
            raise RequestError("invalid_request", "choice must be a list of one or more strings")
        # One terminal and not a rule for each, since the parser allows only so many alternatives.
        return _encode({"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_encode_json, value))})
    if not isinstance(value, str):
        raise RequestError("invalid_request", f"{kind} must be a string")
    if kind == "regex":
        from llguidance import regex_to_lark

        value = f"start: /{regex_to_lark(value, 'dw')}/"  # \d and \w are ASCII, as in a schema's patterns
    return _encode({"lark_grammar": value})


def json_rule(schema: Any) -> str:
    """Return the body of a Lark rule that holds JSON to `schema` as strictly as a `json_schema` grammar does."""
    _check_text("json_schema", schema)
    return "%json " + _encode_json(_with_options(schema))


def _check_text(kind: GrammarKind, value: Any) -> None:
    try:
        size_bytes = len(_encode_json(value).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError("invalid_request", f"the {kind} cannot be written as JSON: {error}") from None
    if size_bytes > MAX_GRAMMAR_BYTES:
        raise RequestError(
            "invalid_request", f"the {kind} has {size_bytes:,} bytes but the limit is {MAX_GRAMMAR_BYTES:,}; shorten it"
        )


def _with_options(schema: Any) -> dict[str, Any]:
    """Return the schema as a dict, with our options for white space in place of its own."""
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError("invalid_request", f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("invalid_request", "a JSON schema must be an object")
    return schema | {"x-guidance": _JSON_OPTIONS}


def _encode(grammar: dict[str, Any]) -> str:
    return _encode_json({"grammars": [grammar]})


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
