"""This builder writes a grammar in llguidance's Lark dialect, from free text, markers and JSON schemas.

The lexer is greedy and never goes back. So text that must end at a marker is a lazy lexeme, which wins as soon as it
matches, and a marker that is a token of its own is named by its id, since no text matches a special token.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from llm_engine.frontend.grammar.build import MAX_GRAMMAR_BYTES, json_rule, too_large
from llm_engine.frontend.tokenizer import Tokenizer

ANY_TEXT = "(?s:.*)"


def literal(text: str) -> str:
    """Return the expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    """Return the expression for a regex, which may come from `re.escape`."""
    return "/" + pattern.replace("\\\n", r"\n").replace("\\\r", r"\r").replace("/", r"\/") + "/"


class Lark:
    """Each method returns an expression, and adds the rules that it needs. `loose` is as in `schema.relax`."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int], loose: bool) -> None:
        self._tokenizer, self._end_ids, self._loose = tokenizer, end_ids, loose
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        """Return the whole grammar."""
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", f"TEXT: /{ANY_TEXT}/", *rules])

    def rule(self, body: str, options: str = "") -> str:
        """Give an expression a name. Raise RequestError as soon as the grammar is too large."""
        if not body.strip():
            return ""
        if (options, body) not in self._names:
            self._names[options, body] = f"rule_{len(self._names)}"
            self._size += len(body)
            if self._size > MAX_GRAMMAR_BYTES:
                raise too_large("grammar of the tools", self._size)
        return self._names[options, body]

    def lazy(self, pattern: str) -> str:
        return self.rule(regex(pattern), "[lazy]")

    def json(self, schema: dict[str, Any]) -> str:
        """Match JSON under a schema, which stays a document of its own so that its `$ref`s keep their meaning."""
        return self.rule(json_rule(schema, self._loose))

    def marker(self, marker: str, lazy: bool = False) -> str:
        """Match a marker, whether its parts are spelled out or are tokens of their own."""
        parts = _parts(marker)
        spelled = [self.lazy(re.escape(part)) if lazy else literal(part) for part in parts]
        choices = (" | ".join([text, *self._token(part)]) for text, part in zip(spelled, parts, strict=True))
        return self.rule(" ".join(f"({choice})" for choice in choices))

    def text(self, without: str = "") -> str:
        """Match any text, with any special token but the first of the marker `without`."""
        return f"{self._special_tokens(without)} TEXT"

    def text_until(self, marker: str) -> str:
        """Match any text, and then the first occurrence of a marker."""
        first = _parts(marker)[0]
        ends = [self.lazy(ANY_TEXT + re.escape(first)), *(f"TEXT {token}" for token in self._token(first))]
        return f"{self._special_tokens(marker)} ({' | '.join(ends)}) {self.marker(marker.removeprefix(first))}"

    def closed(self, pattern: str, marker: str) -> str:
        """Match a regex, and then a marker that has one part."""
        text = "TEXT" if pattern == ANY_TEXT else regex(pattern)
        ends = [self.lazy(f"(?:{pattern}){re.escape(marker)}"), *(f"{text} {token}" for token in self._token(marker))]
        return self.rule(" | ".join(ends))

    def _token(self, text: str) -> list[str]:
        token_id = self._tokenizer.token_id(text)
        return [f"<[{token_id}]>"] if token_id in self._tokenizer.added_ids else []

    def _special_tokens(self, without: str) -> str:
        """Match texts that each end in a special token."""
        ids = self._tokenizer.control_ids.difference(self._end_ids, map(self._tokenizer.token_id, _parts(without)[:1]))
        firsts, lasts = (sorted(each for each in ids if each + step not in ids) for step in (-1, 1))
        ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
        return self.rule(f"(TEXT <[{ranges}]>)*") if ids else ""


def _parts(marker: str) -> list[str]:
    """Split a marker such as `<|channel|>final<|message|>` where its tokens may end."""
    return [part for part in re.split(r"(<\|\w+\|?>)", marker) if part]
