"""Rebuild a model's original tokenizer from the vocabulary in its GGUF file."""

from reprlib import repr as short_repr
from typing import Annotated, Any

from gguf import TokenType
from msgspec import Meta
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, find_pre_tokenizer

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space
_REMEDY = "give the original model's with --tokenizer"
_MAX_PIECE_CHARS = 256  # SentencePiece merges far shorter ones
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file states one end token where the original had several, so llama.cpp knows the others by name.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"}
_END_TOKENS |= {"<eos>", "<turn|>", "<|tool_response>"}  # Gemma's
_END_TOKENS |= {"<end_of_utterance>", "[e~[", "[EOS]"}  # SmolVLM's, MiniMax's and Kimi's
_SENTENCEPIECE_END = "</s>"  # To Qwen and Gemma it is an HTML tag, and no control token.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Its other special tokens swallow the spaces that follow them.
_HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}  # With these, `<|end|>` ends only one message of an answer.


def end_token_ids(metadata: Metadata, vocab_size: int) -> list[int]:
    """Return the tokens that end a sequence, and check that the vocabulary fits the model's `vocab_size`."""
    settings = metadata.under("tokenizer.ggml")
    tokens = settings.get("tokens", list[str], [])
    if len(tokens) > vocab_size:
        raise metadata.damaged(f"it has {len(tokens):,} tokens, but embeddings for {vocab_size:,}")
    ids = [_token_id(settings, name, vocab_size) for name in ("eos", "eot", "eom")]
    names = _END_TOKENS
    if _HARMONY_END_TOKENS.issubset(tokens):
        names = (names - {"<|end|>"}) | _HARMONY_END_TOKENS
    if _SENTENCEPIECE_END in tokens and "<eos>" not in tokens:
        index = tokens.index(_SENTENCEPIECE_END)
        if settings.get("token_type", list[int], [])[index : index + 1] == [TokenType.CONTROL]:
            ids.append(index)
    ids += [index for index, token in enumerate(tokens) if token in names]
    return [token_id for token_id in ids if token_id is not None]


def special_tokens(metadata: Metadata) -> dict[str, str]:
    """Return the special tokens by the names that chat templates use."""
    settings = metadata.under("tokenizer.ggml")
    tokens = settings.get("tokens", list[str])
    ids = {name: _token_id(settings, key, len(tokens)) for name, key in _SPECIAL_TOKENS.items()}
    return {name: tokens[token_id] for name, token_id in ids.items() if token_id is not None}


def chat_templates(metadata: Metadata) -> dict[str, str]:
    """Return the file's chat templates by their names."""
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {name: source for name, key in keys.items() if (source := metadata.get(key, str, None))}


def check_tokenizer(metadata: Metadata) -> None:
    """Raise `StartError` unless the tokenizer is of a kind that can be rebuilt. This reads no vocabulary."""
    settings = metadata.under("tokenizer.ggml")
    if (kind := settings.get("model", str, "none")) not in ("gpt2", "llama", "gemma4"):
        raise metadata.unsupported(f"a tokenizer of the kind {short_repr(kind)}", _REMEDY)
    if kind == "gpt2" and (name := settings.get("pre", str, "default")) not in PRE_TOKENIZERS:
        raise metadata.unsupported(f"the pre-tokenizer {short_repr(name)}", _REMEDY)


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    """Return the tokenizer, or raise `StartError` if the file does not say enough to give the original's tokens."""
    check_tokenizer(metadata)
    settings = metadata.under("tokenizer.ggml")
    kind = settings.get("model", str)
    tokens = list(settings.get("tokens", Annotated[list[str], Meta(min_length=1)]))
    types = settings.get("token_type", _list_of(int, len(tokens)), [TokenType.NORMAL] * len(tokens))
    # The converter pads the vocabulary to the size of the embedding, with tokens that the original does not have.
    used = 1 + max((index for index, token_type in enumerate(types) if token_type != TokenType.UNUSED), default=0)
    if kind == "llama":
        # Gemma's runs of spaces are tokens that are matched in the text, where a space is still a space.
        for index, token in enumerate(tokens):
            if types[index] == TokenType.USER_DEFINED and len(token) > 1 and not token.strip(_SPACE):
                tokens[index] = " " * len(token)
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens[:used])))}
    architecture = metadata.get("general.architecture", str, "")
    if kind == "gpt2":
        rule = find_pre_tokenizer(settings.get("pre", str), architecture)
        tokenizer, adds_bos = _byte_level(settings, vocabulary, rule), rule.adds_bos
    else:
        tokenizer, adds_bos = _sentencepiece(settings, vocabulary, types), True
    is_phi3 = kind == "llama" and architecture == "phi3"
    added_tokens = []
    for token, token_type in zip(tokens, types, strict=True):
        special = token_type in (TokenType.CONTROL, TokenType.UNKNOWN)
        if special or token_type == TokenType.USER_DEFINED:
            rstrip = is_phi3 and token not in _PHI3_UNSTRIPPED
            added_tokens.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added_tokens)
    markers = {
        name: {"id": name, "ids": [token_id], "tokens": [tokens[token_id]]}
        for name, default in (("bos", adds_bos), ("eos", False))
        if settings.get(f"add_{name}_token", bool, default)
        and (token_id := _token_id(settings, name, len(tokens))) is not None
    }
    template = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in markers]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=list(markers.values()))
    return tokenizer


def _byte_level(settings: Metadata, vocabulary: dict[str, int], rule: PreTokenizer) -> Tokenizer:
    """Return a tokenizer of GPT-2's kind."""
    tokenizer = Tokenizer(
        models.BPE(vocabulary, _listed_merges(settings, vocabulary), ignore_merges=rule.ignore_merges)
    )
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = rule.build()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(settings: Metadata, vocabulary: dict[str, int], types: list[int]) -> Tokenizer:
    """Return a tokenizer of Llama 2's or Gemma's kind, which merges characters and falls back on bytes."""
    lists_merges = settings.get("model", str) == "gemma4"
    merges = _listed_merges(settings, vocabulary) if lists_merges else _merges_by_score(settings, vocabulary, types)
    unknown = next((token for token, index in vocabulary.items() if types[index] == TokenType.UNKNOWN), None)
    options: dict[str, Any] = {"unk_token": unknown} if unknown else {}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True, **options))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_space_prefix", bool, True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _listed_merges(settings: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in settings.get("merges", list[str]):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise settings.damaged(f"its tokenizer has the merge {short_repr(merge)}, but not the tokens for it")
        merges.append((left, right))
    return merges


def _merges_by_score(settings: Metadata, vocabulary: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """Return the merges in SentencePiece's order, in which the pair whose result scores highest comes first."""
    scores = settings.get("scores", _list_of(float, len(types)), [0.0] * len(types))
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


def _token_id(settings: Metadata, name: str, vocab_size: int) -> int | None:
    # Some converters write -1, signed or not, for a token that the model lacks.
    token_id = settings.get(f"{name}_token_id", int, -1)
    if token_id in (-1, 2**32 - 1):
        return None
    if not 0 <= token_id < vocab_size:
        raise settings.damaged(f"its {name}_token_id is {token_id:,}, but it has {vocab_size:,} tokens")
    return token_id


def _list_of(kind: type, length: int) -> object:
    return Annotated[list[kind], Meta(min_length=length, max_length=length)]  # type: ignore[valid-type]
