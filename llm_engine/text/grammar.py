"""Turns what a request asks for into llguidance's grammar format."""

import json
from typing import Any, Literal

from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.text.matcher import GrammarCompiler

GrammarKind = Literal["json_object", "json_schema", "regex", "choice", "lark"]


def build_grammar(kind: GrammarKind, value: Any) -> str:
    from llguidance import LLMatcher, grammar_from

    try:
        if kind in ("json_object", "json_schema"):
            return LLMatcher.grammar_from_json_schema({"type": "object"} if kind == "json_object" else value)
        return grammar_from(kind, json.dumps(value) if kind == "choice" else value)
    except ValueError as error:
        raise RequestError("invalid_request", f"the {kind} is not valid: {error}") from None


class GrammarChecker:
    def __init__(self, config: EngineConfig) -> None:
        self._compiler = GrammarCompiler(config)

    def check(self, grammar: str) -> None:
        self._compiler.compile(grammar)
