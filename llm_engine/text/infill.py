"""Fill-in-the-middle prompts, from which a model writes what belongs between two texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from llm_engine.text.tokenizer import Tokenizer


class Side(Enum):
    """The text before the gap, or the text after it."""

    PREFIX = auto()
    SUFFIX = auto()


PREFIX, SUFFIX = Side
LAYOUTS: tuple[tuple[str | Side, ...], ...] = (
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma, Olmo
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", PREFIX, "<fim-suffix>", SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<|code_prefix|>", PREFIX, "<|code_suffix|>", SUFFIX, "<|code_middle|>"),  # GLM
    ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),  # Code Llama
    ("<[fim-suffix]>", SUFFIX, "<[fim-prefix]>", PREFIX, "<[fim-middle]>"),  # Seed-Coder
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
)
# A model may end the middle with one of these, which its generation config seldom lists.
END_TOKENS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "▁<EOT>")


@dataclass(frozen=True)
class InfillFormat:
    """One model's layout, with token ids for its markers, and the tokens that end the middle."""

    layout: tuple[int | Side, ...]
    end_ids: tuple[int, ...]

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        sides = {PREFIX: prefix, SUFFIX: suffix}
        return [token_id for part in self.layout for token_id in (sides[part] if isinstance(part, Side) else [part])]


def without_opening_space(tokenizer: Tokenizer, text: str, token_ids: list[int]) -> list[int]:
    """Return the ids of a text that continues another, without the space that SentencePiece puts first."""
    if not tokenizer.token_bytes(tokenizer.encode("a", False)[0]).startswith(b" "):
        return token_ids
    line_break, after_break = tokenizer.encode("\n", False), tokenizer.encode("\n" + text, False)
    return after_break[len(line_break) :] if after_break[: len(line_break)] == line_break else token_ids


def detect_infill_format(tokenizer: Tokenizer, vocab_size: int) -> InfillFormat | None:
    """Return the format whose markers are all tokens of the model, if there is one."""

    def known_ids(tokens: Sequence[str]) -> dict[str, int]:
        found = {token: tokenizer.token_id(token) for token in tokens}
        return {token: token_id for token, token_id in found.items() if token_id is not None and token_id < vocab_size}

    for layout in LAYOUTS:
        markers = [part for part in layout if isinstance(part, str)]
        if len(marker_ids := known_ids(markers)) == len(markers):
            parts = tuple(marker_ids[part] if isinstance(part, str) else part for part in layout)
            return InfillFormat(parts, (*marker_ids.values(), *known_ids(END_TOKENS).values()))
    return None
