"""The grammar of a chat's whole output: first the reasoning, and then the answer or the calls."""

import re
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, Self

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar import build
from llm_engine.text.grammar.build import ANSWER, Constraint, Grammar, ThinkingBudget
from llm_engine.text.grammar.lark import Lark, literal
from llm_engine.text.grammar.schema import note_relaxed
from llm_engine.text.grammar.text_matcher import Prose, TextRules
from llm_engine.text.reasoning import Reasoning
from llm_engine.text.tokenizer import Tokenizer
from llm_engine.text.tools.plan import ToolPlan


@dataclass(frozen=True)
class AnswerRules:
    """All the rules that a request sets for its output."""

    constraint: Constraint | None
    tools: ToolPlan | None = None
    reasoning: Reasoning | None = None
    thinking_budget: int | None = None

    @property
    def is_free(self) -> bool:
        """Tell whether the answer may be any text, and so may go on for as long as the request likes."""
        return not (self.constraint or (self.tools and self.tools.required))

    def grammar(self, tokenizer: Tokenizer) -> str | None:
        """Return the grammar, or None if the output needs none."""
        thinking = self._thinking(tokenizer)
        if not (self.tools or self.reasoning):
            return build.build_grammar(*self.constraint) if self.constraint else None
        if not (self.tools or self.constraint or thinking):
            return None
        # There are three forms, from the loosest to the strictest. One that is too large is replaced by the one before.
        loosest = self._loosest()
        parts = fallback = last_resort = loosest._parts(Lark(loose=True))
        try:
            if loosest != self:
                parts = fallback = self._parts(Lark(loose=True))
            parts = self._parts(Lark(loose=False))
        except RequestError:
            note_relaxed("the parameters of tools that are too large together")
        return Grammar(
            parts,
            fallback=None if fallback == parts else fallback,
            bounds_numbers=self.constraint is None or self.constraint.kind == "json_schema",
            thinking=thinking,
            text=self._text_rules(),
            last_resort=None if last_resort == fallback else last_resort,
            schemas=self._schemas(),
        ).encode()

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that must reach the parsers even if they are special tokens."""
        of_tools = self.tools.format.markers if self.tools else ()
        of_reasoning = self.reasoning.format.markers if self.reasoning else ()
        return of_tools + of_reasoning

    @property
    def _text_follows_calls(self) -> bool:
        """Tell whether text may follow the calls."""
        return self.is_free and self.tools is not None and self.tools.parallel and not self.tools.format.ends_turn

    def _loosest(self) -> Self:
        """Return rules that ask nothing of JSON but its type, and leave the rest to the check of its whole schema."""
        constraint = self.constraint
        if constraint and constraint.kind == "json_schema":
            constraint = constraint._replace(value=build.loosest_schema(constraint.value))
        tools = self.tools and replace(self.tools, strict=frozenset())
        return replace(self, constraint=constraint, tools=tools)

    def _schemas(self) -> dict[str, dict[str, Any]]:
        """Return the whole schemas that the answer and the calls of strict tools are checked against."""
        schemas = {name: self.tools.schemas[name] for name in sorted(self.tools.strict)} if self.tools else {}
        if self.constraint and self.constraint.kind == "json_schema":
            schemas[ANSWER] = self.constraint.value
        return {name: build.whole_schema(schema) for name, schema in schemas.items()}

    def _text_rules(self) -> TextRules:
        prose = None
        if self.tools and self.is_free:
            openings = self.tools.openings
            prose = Prose(openings.in_answer, openings.bare, self._text_follows_calls)
        return TextRules(self.markers, self.reasoning, self.constraint is not None, prose)

    def _thinking(self, tokenizer: Tokenizer) -> ThinkingBudget | None:
        if self.reasoning is None or self.thinking_budget is None:
            return None
        # Some tokenizers put a space before a text.
        ids = tokenizer.encode(self.reasoning.format.closer, add_special_tokens=False)
        closer_ids = list(dropwhile(lambda token_id: tokenizer.token_bytes(token_id).isspace(), ids))
        return ThinkingBudget(self.reasoning, self.thinking_budget, closer_ids)

    def _parts(self, lark: Lark) -> list[dict[str, Any]]:
        """Return llguidance's grammars: the one of the output, and the request's constraint if that uses it."""
        header = literal(self.reasoning.format.answer_header) if self.reasoning else ""
        answers, parts = [], []
        if self.constraint and not (self.tools and self.tools.required):
            answers.append(f"{header} @answer")
            parts.append({"name": "answer", **build.grammar_part(*self.constraint, lark.loose)})
        if plan := self.tools:
            schemas = {
                name: {"type": "object"} if lark.loose and name not in plan.strict else schema
                for name, schema in plan.schemas.items()
            }
            parallel = plan.parallel and not plan.format.ends_turn
            if self.is_free:  # The reasoning and the prose are left to `TextMatcher`.
                calls = plan.format.opened_rule(lark, schemas, parallel)
                return [{"lark_grammar": lark.source(f"{calls} TEXT" if self._text_follows_calls else calls)}]
            answers.append(plan.format.forced_rule(lark, schemas, parallel))
        start = lark.rule(" | ".join(answers) or f"{header} TEXT")
        if self.reasoning:
            reasoning_format = self.reasoning.format
            gap = "" if self.is_free or reasoning_format.answer_header else r"/\n{1,2}/?"
            thought = f"{lark.text_until(reasoning_format.closer)} {literal(reasoning_format.after_closer)} {gap}"
            if not self.reasoning.opened:
                thought = f"({lark.lazy(re.escape(reasoning_format.opener))} {thought})?"
            start = f"{thought} {start}"
        return [{"lark_grammar": lark.source(start)}, *parts]
