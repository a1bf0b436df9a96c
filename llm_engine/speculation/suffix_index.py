"""Drafts that need no model: they repeat what followed the longest earlier match of a sequence's last tokens.

Tokens are held as a string with one character for each, so that a search is one native call and needs no table. Such
a search costs far less than the attention that a step pays over the same tokens.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llm_engine.speculation.proposal import MAX_DRAFT_TOKENS, AcceptanceRates, Proposal

MAX_MATCH_TOKENS = 32  # A longer match counts as one of this length.
RECENT_TOKENS = 1 << 17  # The index of this many recent output tokens takes about 20 MB.
_KEY_TOKENS = 4
_MAX_PAUSE_TOKENS = 10  # the longest time for which a proposer that finds nothing stops searching
_BREAK = chr(0x10FFFF)  # No vocabulary is this large, so no match runs across it.

# A guess is of a kind by the length of its match. Each kind has a prior chance of being right.
_KINDS = (0, 0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, *[6] * 12, *[7] * (MAX_MATCH_TOKENS + MAX_DRAFT_TOKENS))
_PRIORS = (0.15, 0.37, 0.47, 0.62, 0.7, 0.82, 0.93, 0.97)


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class Match(NamedTuple):
    """The `length` tokens of a text that come before its position `end` are the sequence's last ones."""

    length: int
    end: int


def longest_match(text: str, suffix: str, known: Match) -> Match:
    """Return the latest of the longest matches that some token follows, if it is longer than the `known` one."""
    best, limit = known, len(text) - 1
    while best.length < len(suffix):
        length = best.length + 1
        if (start := text.rfind(suffix[-length:], 0, limit)) < 0:
            break
        end = start + length
        while length < min(len(suffix), end) and text[end - length - 1] == suffix[-length - 1]:
            length += 1
        best, limit = Match(length, end), end - 1
    return best


class RecentOutputs:
    """An index of the last outputs of a worker. Each `TokenChain.scope` sees only its own."""

    def __init__(self, max_tokens: int = RECENT_TOKENS) -> None:
        self._max_tokens = max_tokens
        self._tokens = 0
        self._outputs: deque[tuple[bytes, str]] = deque()  # oldest first
        self._latest: dict[bytes, dict[str, str]] = {}  # for each scope and run of tokens: the last output with it

    def add(self, scope: bytes, text: str) -> None:
        text = text[-self._max_tokens // 8 :]  # One output must not displace all the others.
        if len(text) <= _KEY_TOKENS:
            return
        self._latest.setdefault(scope, {}).update(dict.fromkeys(_keys(text), text))
        self._outputs.append((scope, text))
        self._tokens += len(text)
        while self._tokens > self._max_tokens:
            self._evict(*self._outputs.popleft())

    def find(self, scope: bytes, suffix: str) -> str:
        """Return the last output that has the end of `suffix` in it, or an empty string."""
        latest = self._latest.get(scope)
        return latest.get(suffix[-_KEY_TOKENS:], "") if latest else ""

    def _evict(self, scope: bytes, text: str) -> None:
        self._tokens -= len(text)
        latest = self._latest.get(scope, {})
        for key in _keys(text):
            if latest.get(key) is text:
                del latest[key]
        if not latest:
            self._latest.pop(scope, None)


def _keys(text: str) -> list[str]:
    return [text[start : start + _KEY_TOKENS] for start in range(len(text) - _KEY_TOKENS)]


class SuffixProposer:
    """The proposer of one sequence, which copies from its prediction, its prompt, its output and the recent outputs.

    It learns from every guess, even one that no step verified, because the tokens that came show whether it was right.
    """

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int], recent: RecentOutputs, scope: bytes) -> None:
        self._recent, self._scope = recent, scope
        self._text = as_text(prompt)
        if prediction:  # It is written after the prompt's end, and so matches from the first token on.
            self._text = self._text[-MAX_MATCH_TOKENS:] + as_text(prediction) + _BREAK + self._text
        self._prompt_end = len(self._text)
        self._length = len(prompt)  # of the sequence, as far as the text has it
        self._rates = AcceptanceRates(_PRIORS)
        self._match, self._guess = Match(0, 0), ""
        self._paused_until = 0  # It does not search again until the sequence has this many tokens.
        self._is_own = False  # The match lies in its own text, and not in a recent output.

    def propose(self, token_ids: list[int], max_tokens: int, min_chance: float, forced: Sequence[int] = ()) -> Proposal:
        """Guess up to `max_tokens` tokens that follow `token_ids`, as far as they have `min_chance` of acceptance.

        A grammar allows only the `forced` tokens next, so the guess begins with them.
        """
        if len(token_ids) < self._paused_until and not forced:
            return Proposal([], [])
        if len(token_ids) > self._length:
            self._advance(as_text(token_ids[self._length :]))
        match, guess = self._match, self._guess
        if certain := as_text(forced[:max_tokens]):
            match, _, guess = self._look_up(self._text + certain, certain)
        chances, chance = [1.0] * len(certain), 1.0
        for kind in _KINDS[match.length : match.length + min(max_tokens - len(certain), len(guess))]:
            if (chance := chance * self._rates.rates[kind]) < min_chance:
                break
            chances.append(chance)
        if not chances:  # The more a row costs, the longer a match must grow, so the longer the search can pause.
            self._paused_until = len(token_ids) + int(min_chance * _MAX_PAUSE_TOKENS)
        return Proposal(list(map(ord, (certain + guess)[: len(chances)])), chances)

    def close(self, token_ids: list[int]) -> None:
        """Leave the sequence's output to later sequences, with the end of the prompt that led to it."""
        text = self._text[max(0, self._prompt_end - MAX_MATCH_TOKENS) :].rpartition(_BREAK)[2]
        self._recent.add(self._scope, text + as_text(token_ids[self._length :]))

    def _advance(self, new: str) -> None:
        """Take the tokens that have come, and make the next guess."""
        for offset, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
            self._rates.record(_KINDS[self._match.length + offset], guessed == actual)
            if guessed != actual:
                break
        self._text += new
        self._length += len(new)
        self._match, self._is_own, self._guess = self._look_up(self._text, new)

    def _look_up(self, text: str, new: str) -> tuple[Match, bool, str]:
        """Return the best match for a text that has gained `new`, whether it lies in that text, and what follows it."""
        suffix = text[-MAX_MATCH_TOKENS:]
        length, end = self._match
        # A match that has held is kept, for a later one of the same length is less likely to go on.
        held = self._is_own and length > 0 and text.startswith(new, end)
        match = Match(min(length + len(new), MAX_MATCH_TOKENS), end + len(new)) if held else Match(0, 0)
        match, source = longest_match(text, suffix, match), text
        output = self._recent.find(self._scope, suffix)
        if (other := longest_match(output, suffix, match)) is not match:
            match, source = other, output
        guess = source[match.end : match.end + MAX_DRAFT_TOKENS] if match.length else ""
        if source is text and len(guess) < MAX_DRAFT_TOKENS:  # The guess has reached the present, so it is a cycle.
            guess = (guess * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS]
        return match, source is text, guess.partition(_BREAK)[0]
