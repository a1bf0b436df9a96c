"""The check of a finished answer, or of a call's arguments, against the whole schema.

A schema can make that take any time, so only the grammar server's processes run it.
"""

import json
import textwrap
from decimal import Decimal
from itertools import takewhile
from typing import Any, NoReturn

import jsonschema_rs
import regex
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import ANSWER
from llm_engine.text.grammar.schema import LARK_KEYWORD
from llm_engine.text.result import FinishedJson

# Schemas often name no draft, or the wrong one. The newest in which a schema is valid knows the most of its keywords.
_DRAFTS = (
    jsonschema_rs.Draft202012Validator,
    jsonschema_rs.Draft201909Validator,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


class _PatternKeyword:
    """The keyword `pattern`, with regexes too that JavaScript or Python take and the standard does not."""

    def __init__(self, parent_schema: dict[str, Any], value: str, schema_path: list[str | int]) -> None:
        self._pattern = value
        try:
            self._matches = _DRAFTS[0]({"pattern": value}).is_valid
        except jsonschema_rs.ValidationError:
            self._matches = regex.compile(value).search

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._matches(instance):
            raise ValueError(f"{json.dumps(instance)} does not match {json.dumps(self._pattern)}")


class _LarkKeyword:
    """The keyword that holds string properties to Lark grammars."""

    def __init__(self, parent_schema: dict[str, Any], value: dict[str, str], schema_path: list[str | int]) -> None:
        self._starts = {}
        for name, grammar in value.items():
            source = json.dumps({"grammars": [{"lark_grammar": grammar}]})
            self._starts[name] = LLMatcher(_BYTES, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            if problem := self._starts[name].get_error():
                raise ValueError(f"the Lark grammar of {name} does not compile: {problem}")

    def validate(self, instance: Any) -> None:
        for name, start in self._starts.items():
            if isinstance(instance, dict) and isinstance(text := instance.get(name), str):
                matcher, encoded = start.deep_copy(), text.encode()
                matched = len(list(takewhile(matcher.consume_token, encoded)))
                if matched < len(encoded) or not matcher.is_accepting():
                    raise ValueError(f"{name} leaves its Lark grammar at byte {matched}")


_BYTES = LLTokenizer("byte")
_KEYWORDS: dict[str, Any] = {"pattern": _PatternKeyword, LARK_KEYWORD: _LarkKeyword}


def validator(tool: str, schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Return a schema's validator, which fetches nothing, or refuse a schema that is not valid."""
    problems = []
    for draft in _DRAFTS:
        try:
            return draft(schema, validate_formats=True, offline=True, keywords=_KEYWORDS)
        except ValueError as error:
            problems.append(_describe(error))
    whose = "" if tool == ANSWER else f" of the tool {tool}"
    raise RequestError("invalid_request", f"the schema{whose} is not valid: {problems[0]}")


def validate(finished: FinishedJson, schema: dict[str, Any]) -> None:
    """Raise RequestError unless the text is JSON that fits the schema."""
    what = "the answer" if finished.tool == ANSWER else f"the call of {finished.tool}"
    try:
        value, _ = _decoder.raw_decode(finished.text.lstrip())  # The client may have asked for the end token's text.
    except (ValueError, RecursionError):
        if finished.may_be_cut:
            return
        raise RequestError("grammar_failed", f"{what} is not JSON; send the request again") from None
    try:
        validator(finished.tool, schema).validate(value)
    except ValueError as error:
        remedy = "a grammar cannot enforce all of this schema, so say the rule in the prompt too, or simplify it"
        raise RequestError("grammar_failed", f"{what} does not fit its schema ({_describe(error)}); {remedy}") from None


def _describe(error: ValueError) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return textwrap.shorten(str(error), 300)
    # The message quotes the value first, and then names the rule.
    message = error.message if len(error.message) <= 300 else f"{error.message[:150]}...{error.message[-150:]}"
    return f"at /{'/'.join(map(str, error.instance_path))[:200]}: {message}" if error.instance_path else message


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


_decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=_refuse_constant)
