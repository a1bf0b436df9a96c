"""Grammars in llguidance's format, written from a schema, a regex, a choice or a Lark grammar."""

import json
from typing import Any, Literal, NamedTuple, Self

import msgspec

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.schema import relax, without_annotations
from llm_engine.text.grammar.text_matcher import TextRules
from llm_engine.text.limits import check_count, check_depth, too_deep
from llm_engine.text.reasoning import Reasoning
from llm_engine.text.request import StructuredOutputs

GrammarKind = Literal["json_schema", "regex", "choice", "lark"]

MAX_GRAMMAR_BYTES = 128 * 1024
ANSWER = ""  # Among the names of tools, this stands for the answer.

# These replace any options in the schema. With free whitespace, a small model pads its answer until it runs out of
# tokens. Being lenient, llguidance takes a `oneOf` whose alternatives may overlap as an `anyOf`.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}


class Constraint(NamedTuple):
    """One kind of structured output, with its schema, regex, choices or grammar."""

    kind: GrammarKind
    value: Any


class ThinkingBudget(msgspec.Struct, frozen=True):
    """The number of tokens after which the reasoning is ended, with `closer_ids`."""

    reasoning: Reasoning
    tokens: int
    closer_ids: list[int]


class Grammar(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides a request's masks. It travels as the text in `Sampling.grammar`."""

    grammars: list[dict[str, Any]]  # in llguidance's format; the first may refer to the others
    fallback: list[dict[str, Any]] | None = None  # looser ones, for where `grammars` exceed llguidance's limits
    bounds_numbers: bool = False
    thinking: ThinkingBudget | None = None
    text: TextRules | None = None
    last_resort: list[dict[str, Any]] | None = None  # ones that take any JSON, for where `fallback` exceeds them too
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


def requested_constraint(wanted: StructuredOutputs | None) -> Constraint | None:
    """Return the one constraint that `wanted` sets, or refuse it if it sets none or several."""
    if wanted is None:
        return None
    schema = _parse_schema(wanted.json) if isinstance(wanted.json, str) else wanted.json
    check_depth(schema, "schema")
    constraints = (
        Constraint("json_schema", schema),
        Constraint("json_schema", {"type": "object"} if wanted.json_object else None),
        Constraint("regex", wanted.regex),
        Constraint("choice", wanted.choice),
        Constraint("lark", wanted.grammar),
    )
    given = [constraint for constraint in constraints if constraint.value is not None]
    if len(given) != 1:
        message = "structured_outputs needs exactly one of json, json_object, regex, choice and grammar"
        raise RequestError("invalid_request", message, "structured_outputs")
    return given[0]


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
    _check_size("json_schema", whole)
    return whole


def loosest_schema(schema: Any) -> dict[str, Any]:
    """Return the schema of any JSON that has this one's type. A schema over the size limit is refused even so."""
    _check_size("json_schema", schema)
    return {key: value for key, value in _as_object(schema).items() if key == "type"}


def grammar_part(kind: GrammarKind, value: Any, loose: bool = False) -> dict[str, Any]:
    """Return one of llguidance's grammars. `loose` is as in `schema.relax`."""
    _check_size(kind, value)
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
    _check_size("json_schema", schema)
    return "%json " + _encode_json(schema)


def _parse_schema(text: str) -> Any:
    check_count(len(text), MAX_GRAMMAR_BYTES, "characters", "structured_outputs")
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep("schema") from None
    except ValueError as error:
        raise RequestError("invalid_request", f"the schema is not JSON: {error}", "structured_outputs") from None


def _check_size(kind: GrammarKind, value: Any) -> None:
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
