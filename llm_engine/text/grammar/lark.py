"""A builder of grammars in llguidance's Lark dialect, from text, markers and JSON schemas.

The lexer is greedy and never goes back. So text that must end at a marker is a lazy lexeme, which wins as soon as it
matches. A marker is written as its text, even if it is a token of its own: `TextMatcher` spells such tokens out.
"""

import json
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar.build import json_rule
from llm_engine.text.grammar.text_matcher import UNCONSTRAINED

ANY_TEXT = "(?s:.*)"
MAX_TOOL_GRAMMAR_BYTES = 384 * 1024
_PARAMETER_BITS = 64  # of one of llguidance's parametric rules
_NO_FORCING = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    """Return the expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    """Return the expression for a regex, which may come from `re.escape`."""
    return "/" + pattern.replace("\\\n", r"\n").replace("\\\r", r"\r").replace("/", r"\/") + "/"


class Ending(NamedTuple):
    """The expressions that may follow a member of a set."""

    more: str  # before another member
    last: str  # after the last member
    surplus: str = ""  # If `more` cannot be barred, this follows it once every member has been written.
    early: str = ""  # If `last` cannot be barred, this leads from it to a required member that is missing.
    escape: str = ""  # This leaves the set for good.


class Member(NamedTuple):
    """One member of a set, such as a key with its value."""

    expression: str
    ending: Ending
    required: bool = False


class Lark:
    """A grammar being built. Each method adds rules and returns an expression. `loose` is as in `schema.relax`."""

    def __init__(self, loose: bool) -> None:
        self.loose = loose
        self._names: dict[Hashable, str] = {}
        self._rules: list[str] = []
        self._size = 0

    def source(self, start: str) -> str:
        """Return the whole grammar."""
        source = "\n".join([f"start: {start}", f"TEXT: /{ANY_TEXT}/", *self._rules])
        # llguidance tokenizes the text that a grammar forces, and SentencePiece would take this character for a space.
        return f"{_NO_FORCING}\n{source}" if "\N{LOWER ONE EIGHTH BLOCK}" in source else source

    def declare(self, key: Hashable) -> tuple[str, bool]:
        """Return the name of the rule that `key` stands for, and whether the caller is the first and must define it."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> None:
        """Add a rule. Raise RequestError as soon as the grammar is too large."""
        self._rules.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > MAX_TOOL_GRAMMAR_BYTES:
            message = f"the grammar of the tools is over the limit of {MAX_TOOL_GRAMMAR_BYTES:,} bytes; offer fewer"
            raise RequestError("invalid_request", message, "tools")

    def rule(self, body: str, options: str = "") -> str:
        """Give an expression a name."""
        if not body.strip():
            return ""
        name, is_new = self.declare((options, body))
        if is_new:
            self.define(name + options, body)
        return name

    def lazy(self, pattern: str) -> str:
        return self.rule(regex(pattern), "[lazy]")

    def other_than(self, pattern: str, excluded: Sequence[str]) -> str:
        """Match a lazy regex, but none of the `excluded` texts."""
        if not excluded:
            return self.lazy(pattern)
        return self.rule(f"{regex(pattern)} & ~({' | '.join(map(literal, excluded))})", "[lazy]")

    def escape(self, pattern: str) -> str:
        """Match a lazy regex, after which the rest of the answer is free."""
        name = self.rule(regex(pattern), f'[lazy, capture="{UNCONSTRAINED}"]')
        return self.rule(f"{name} TEXT")

    def json(self, schema: dict[str, Any]) -> str:
        """Match JSON under a schema, which stays a document of its own so that its `$ref`s keep their meaning."""
        return self.rule(json_rule(schema, self.loose))

    def text_until(self, marker: str) -> str:
        """Match any text, and then the first occurrence of a marker."""
        return self.lazy(ANY_TEXT + re.escape(marker))

    def any_order(self, members: Sequence[Member], other: Member | None = None) -> str:
        """Match one or more members in any order: each at most once, the required ones once, and `other` freely.

        The rules' parameter has a bit for each member that has been written, the required ones first. Members past the
        last bit are treated as `other` is.
        """
        name, is_new = self.declare((tuple(members), other))
        if not is_new:
            return f"{name}::0x0"
        ordered = sorted(members, key=lambda member: not member.required)
        counted, uncounted = ordered[:_PARAMETER_BITS], [*ordered[_PARAMETER_BITS:], *filter(None, [other])]
        num_required = sum(member.required for member in counted)
        is_complete, is_full = f"is_ones([0:{num_required}])", f"is_ones([0:{len(counted)}])"
        endings = dict.fromkeys(member.ending for member in [*counted, *uncounted])
        after = {ending: f"{name}_{index}" for index, ending in enumerate(endings)}
        choices = [
            f"{member.expression} {after[member.ending]}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(counted)
        ]
        choices += [f"{member.expression} {after[member.ending]}::_" for member in uncounted]
        self.define(f"{name}::_", " | ".join(choices))
        for ending, rule in after.items():
            choices = [
                f"{ending.more} {name}::_" + ("" if uncounted else f" %if not({is_full})"),
                ending.last + (f" %if {is_complete}" if num_required else ""),
            ]
            if ending.surplus and not uncounted:
                choices.append(f"{ending.more} {ending.surplus} {rule}::_ %if {is_full}")
            if ending.early and num_required:
                choices.append(f"{ending.last} {ending.early} {name}::_ %if not({is_complete})")
            self.define(f"{rule}::_", " | ".join(filter(None, [*choices, ending.escape])))
        return f"{name}::0x0"
