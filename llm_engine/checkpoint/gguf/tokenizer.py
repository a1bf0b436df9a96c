"""This module rebuilds a model's original tokenizer from the vocabulary in its GGUF file."""

from dataclasses import dataclass
from reprlib import repr as short_repr
from typing import Annotated, Any

from gguf import TokenType
from msgspec import Meta
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from llm_engine.checkpoint.gguf.metadata import Metadata

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
_REMEDY = "give the original model's with --tokenizer"
_MAX_PIECE_CHARS = 256  # SentencePiece merges far shorter ones
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file states one end token where the original had several, so llama.cpp knows the others by name.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_END_TOKENS |= {"<eos>", "<turn|>", "<|tool_response>"}  # Gemma's
_SENTENCEPIECE_END = "</s>"  # To Qwen and Gemma it is an HTML tag, and no control token.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Its other special tokens swallow the spaces that follow them.
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}  # With these, `<|end|>` ends only one message of an answer.


@dataclass(frozen=True)
class _ByteLevel:
    """A byte-level tokenizer cuts text into words before it merges their bytes. A file only names the rule."""

    pattern: str | None = None  # None for GPT-2's
    single_digits: bool = False
    composes: bool = False  # text is first normalised to NFC
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _OTHERS, _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _OTHERS, _SPACES])
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")  # Marks are letters.
_TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]
)
_O200K = "|".join(
    [
        *(f"{_LEAD}{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
_BYTE_LEVEL = {  # by tokenizer.ggml.pre
    "gpt-2": _ByteLevel(),
    "olmo": _ByteLevel(composes=True),
    "gpt-4o": _ByteLevel(_O200K, whole_words=True),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _ByteLevel(single_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _ByteLevel(_LLAMA3, whole_words=True, adds_bos=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _ByteLevel(_LLAMA3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _ByteLevel(_QWEN2, composes=True)),
    "qwen35": _ByteLevel(_QWEN35, composes=True),
    "tekken": _ByteLevel(_TEKKEN, whole_words=True, adds_bos=True),
}


def end_token_ids(metadata: Metadata, vocab_size: int) -> list[int]:
    """Return the tokens that end a sequence, and check that the vocabulary fits the model's `vocab_size`."""
    stated = metadata.under("tokenizer.ggml")
    tokens = stated.get("tokens", list[str], [])
    if len(tokens) > vocab_size:
        raise metadata.damaged(f"it has {len(tokens):,} tokens, but embeddings for {vocab_size:,}")
    ids = [_token_id(stated, name, vocab_size) for name in ("eos", "eot", "eom")]
    names = _END_TOKENS - {"<|end|>"} | _HARMONY_END_TOKENS if _HARMONY_END_TOKENS.issubset(tokens) else _END_TOKENS
    if _SENTENCEPIECE_END in tokens and "<eos>" not in tokens:
        place = tokens.index(_SENTENCEPIECE_END)
        ids += [place] if stated.get("token_type", list[int], [])[place : place + 1] == [TokenType.CONTROL] else []
    return [each for each in ids if each is not None] + [i for i, token in enumerate(tokens) if token in names]


def special_tokens(metadata: Metadata) -> dict[str, str]:
    """Return the special tokens by the names that chat templates use."""
    stated = metadata.under("tokenizer.ggml")
    tokens = stated.get("tokens", list[str])
    ids = {name: _token_id(stated, key, len(tokens)) for name, key in _SPECIAL_TOKENS.items()}
    return {name: tokens[token_id] for name, token_id in ids.items() if token_id is not None}


def chat_templates(metadata: Metadata) -> dict[str, str]:
    """Return the file's chat templates by their names."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: source for name, key in keys.items() if (source := metadata.get(key, str, None))}


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Return the tokenizer, or raise `StartError` if the file does not say enough to give the original's tokens."""
    stated = metadata.under("tokenizer.ggml")
    if (kind := stated.get("model", str, "none")) not in ("gpt2", "llama", "gemma4"):
        raise metadata.unsupported(f"a tokenizer of the kind {short_repr(kind)}", _REMEDY)
    tokens = stated.get("tokens", Annotated[list[str], Meta(min_length=1)])
    types = stated.get("token_type", _list_of(int, len(tokens)), [TokenType.NORMAL] * len(tokens))
    # The converter pads the vocabulary to the size of the embedding, with tokens that the original does not have.
    used = 1 + max((index for index, each in enumerate(types) if each != TokenType.UNUSED), default=0)
    if kind == "llama":
        # Gemma's runs of spaces are tokens that are matched in the text, where a space is still a space.
        tokens = [
            " " * len(token) if each == TokenType.USER_DEFINED and len(token) > 1 and not token.strip(_SPACE) else token
            for token, each in zip(tokens, types, strict=True)
        ]
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens[:used])))}
    tokenizer, adds_bos = (
        _byte_level(stated, vocabulary) if kind == "gpt2" else _sentencepiece(stated, vocabulary, types)
    )
    strips = kind == "llama" and metadata.get("general.architecture", str, "") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=each != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in _PHI3_UNSTRIPPED,
            )
            for token, each in zip(tokens, types, strict=True)
            if each in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    added = {
        name: {"id": name, "ids": [token_id], "tokens": [tokens[token_id]]}
        for name, default in (("bos", adds_bos), ("eos", False))
        if stated.get(f"add_{name}_token", bool, default)
        and (token_id := _token_id(stated, name, len(tokens))) is not None
    }
    sequence = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in added]
    tokenizer.post_processor = processors.TemplateProcessing(single=sequence, special_tokens=list(added.values()))
    return tokenizer


def _byte_level(stated: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Return a tokenizer of GPT-2's kind, and whether such a one usually begins a text with a token."""
    if (name := stated.get("pre", str, "default")) not in _BYTE_LEVEL:
        raise stated.unsupported(f"the pre-tokenizer {short_repr(name)}", _REMEDY)
    rule, merges = _BYTE_LEVEL[name], _listed_merges(stated, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if rule.single_digits else []
    if rule.pattern:
        steps.append(pre_tokenizers.Split(Regex(rule.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.pattern is None))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer, rule.adds_bos


def _sentencepiece(stated: Metadata, vocabulary: dict[str, int], types: list[int]) -> tuple[Tokenizer, bool]:
    """Return a tokenizer of Llama 2's or Gemma's kind, which merges characters and falls back on bytes."""
    lists_merges = stated.get("model", str) == "gemma4"
    merges = _listed_merges(stated, vocabulary) if lists_merges else _merges_by_score(stated, vocabulary, types)
    unknown = next((token for token, index in vocabulary.items() if types[index] == TokenType.UNKNOWN), None)
    options: dict[str, Any] = {"unk_token": unknown} if unknown else {}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True, **options))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", bool, True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer, True


def _listed_merges(stated: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in stated.get("merges", list[str]):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise stated.damaged(f"its tokenizer has the merge {short_repr(merge)}, but not the tokens for it")
        merges.append((left, right))
    return merges


def _merges_by_score(stated: Metadata, vocabulary: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece merges first the pair whose result has the highest score."""
    scores = stated.get("scores", _list_of(float, len(types)), [0.0] * len(types))
    pieces = {piece for piece, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    # A converter that had only a tokenizer.json writes one score for all. Ids follow the order of the merges too.
    if len({scores[vocabulary[piece]] for piece in pieces}) == 1:
        scores = [-index for index in range(len(types))]
    ranked = sorted(
        (-scores[vocabulary[piece]], -cut, cut - len(piece), vocabulary[piece], piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, min(len(piece), _MAX_PIECE_CHARS))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for *_, left, right in ranked]


def _token_id(stated: Metadata, name: str, tokens: int) -> int | None:
    # Some converters write -1, signed or not, for a token that the model lacks.
    token_id = stated.get(f"{name}_token_id", int, -1)
    if token_id in (-1, 2**32 - 1):
        return None
    if not 0 <= token_id < tokens:
        raise stated.damaged(f"its {name}_token_id is {token_id:,}, but it has {tokens:,} tokens")
    return token_id


def _list_of(kind: type, length: int) -> object:
    return Annotated[list[kind], Meta(min_length=length, max_length=length)]  # type: ignore[valid-type]
