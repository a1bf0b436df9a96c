"""This module writes a schema, a regex, a choice or a Lark grammar in llguidance's format."""

import json
from typing import Any, Literal, Self

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.schema import relax, without_annotations
from llm_engine.text.grammar.text_matcher import TextRules
from llm_engine.text.reasoning import Reasoning

GrammarKind = Literal["json_object", "json_schema", "regex", "choice", "lark"]

MAX_GRAMMAR_BYTES = 128 * 1024
ANSWER = ""  # Among the names of tools, this stands for the answer.

# These replace any options in the schema. With free whitespace, a small model pads its answer until it runs out of
# tokens. Being lenient, llguidance takes a `oneOf` whose alternatives may overlap as an `anyOf`.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}


class ThinkingBudget(msgspec.Struct, frozen=True):
    """A budget ends the reasoning with `closer_ids` once it has this many tokens."""

    reasoning: Reasoning
    tokens: int
    closer_ids: list[int]


class Grammar(msgspec.Struct, frozen=True, omit_defaults=True):
    """This is all that decides a request's masks. It travels as the text in `Sampling.grammar`."""

    grammars: list[dict[str, Any]]  # These are in llguidance's format, and the first may refer to the others.
    fallback: list[dict[str, Any]] | None = None  # These looser ones apply where `grammars` are too much.
    bounds_numbers: bool = False
    thinking: ThinkingBudget | None = None
    text: TextRules | None = None
    last_resort: list[dict[str, Any]] | None = None  # These take any JSON, and apply if `fallback` is too much as well.
    schemas: dict[str, dict[str, Any]] = {}  # Finished JSON is checked against these, by its tool's name or `ANSWER`.

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.convert(json.loads(text), cls)

    def looser(self) -> Self | None:
        """Return the next looser form of this grammar, if it has one."""
        if self.fallback:
            return msgspec.structs.replace(self, grammars=self.fallback, fallback=None)
        if self.last_resort and self.last_resort != self.grammars:
            return msgspec.structs.replace(self, grammars=self.last_resort, last_resort=None)
        return None

    def encode(self) -> str:
        return _encode_json(msgspec.to_builtins(self))


def build_grammar(kind: GrammarKind, value: Any) -> str:
    """Return a grammar. `value` is a schema or its text, a regex, a list of strings or a Lark grammar."""
    part, loose = grammar_part(kind, value), grammar_part(kind, value, loose=True)
    grammar = Grammar([part], None if loose == part else [loose], bounds_numbers="json_schema" in part)
    if kind == "json_schema":
        last_resort = [grammar_part(kind, loosest_schema(value))]
        grammar = msgspec.structs.replace(grammar, last_resort=last_resort, schemas={ANSWER: whole_schema(value)})
    return grammar.encode()


def whole_schema(schema: Any) -> dict[str, Any]:
    """Return a schema as `Grammar.schemas` holds it."""
    whole: dict[str, Any] = without_annotations(_as_object(schema))
    _check_text("json_schema", whole)
    return whole


def loosest_schema(schema: Any) -> dict[str, Any]:
    """Return the schema of any JSON that has this one's type. A schema over the size limit is refused even so."""
    _check_text("json_schema", schema)
    return {key: value for key, value in _as_object(schema).items() if key == "type"}


def grammar_part(kind: GrammarKind, value: Any, loose: bool = False) -> dict[str, Any]:
    """Return one of llguidance's grammars. `loose` is as in `schema.relax`."""
    if kind == "json_object":
        kind, value = "json_schema", {"type": "object"}
    _check_text(kind, value)
    if kind == "json_schema":
        return {"json_schema": _enforceable(value, loose)}
    if kind == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(choice, str) for choice in value)):
            raise RequestError("invalid_request", "choice must be a list of one or more strings")
        # One terminal and not a rule for each, since the parser allows only so many alternatives.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_encode_json, value))}
    if not isinstance(value, str):
        raise RequestError("invalid_request", f"{kind} must be a string")
    if kind == "regex":
        from llguidance import regex_to_lark

        value = f"start: /{regex_to_lark(value, 'dw')}/"  # \d and \w are ASCII, as in a schema's patterns
    return {"lark_grammar": value}


def json_rule(schema: Any, loose: bool = False) -> str:
    """Return the body of a Lark rule that holds JSON to `schema` as strictly as a `json_schema` grammar does."""
    schema = _enforceable(schema, loose)
    _check_text("json_schema", schema)
    return "%json " + _encode_json(schema)


def _check_text(kind: GrammarKind, value: Any) -> None:
    try:
        size_bytes = len(_encode_json(value).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError("invalid_request", f"the {kind} cannot be written as JSON: {error}") from None
    if size_bytes > MAX_GRAMMAR_BYTES:
        message = f"the {kind} has {size_bytes:,} bytes but the limit is {MAX_GRAMMAR_BYTES:,}; shorten it"
        raise RequestError("invalid_request", message)


def _enforceable(schema: Any, loose: bool) -> dict[str, Any]:
    """Return the schema as a relaxed dict, with our options in place of its own."""
    return relax(_as_object(schema), loose) | {"x-guidance": _JSON_OPTIONS}


def _as_object(schema: Any) -> dict[str, Any]:
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError("invalid_request", f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise RequestError("invalid_request", "a JSON schema must be an object")
    return schema


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
