"""A checkpoint's tokenizer. Transformers resolves it once, and after that it loads from a cache."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import tokenizers
import xxhash

from llm_engine.checkpoint.gguf.files import cache_key
from llm_engine.checkpoint.json_files import optional_json
from llm_engine.config import EngineConfig
from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError
from llm_engine.text import tekken

FORMAT_VERSION = 2
SOURCE_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    "tokenizer.model.v*",
    "*.tiktoken",
    "*.jinja",
    "additional_chat_templates/*.jinja",
)
SLICE_CHARS = 2**16
SLICE_ERROR_TOKENS = 256  # more than cutting a text in two can add to its tokens
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write printable Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHAR = {chr(0x100 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}


class ResolvedTokenizer(msgspec.Struct, frozen=True):
    """All that the cache keeps of a tokenizer."""

    json: str  # in the format of the `tokenizers` library
    special_tokens: dict[str, str]  # by the names that templates use, such as bos_token
    chat_templates: dict[str, str]  # "default", and for some checkpoints "tool_use"
    gives_token_types: bool = False  # Transformers passes them on to the model.


def prepare_tokenizer(config: EngineConfig) -> ResolvedTokenizer:
    """Return the resolved tokenizer. Transformers is imported only if the cache has not seen these files."""
    folder = Path(config.tokenizer_folder or config.folder)
    if folder.is_file():
        key = cache_key(folder)
        return cached_value("tokenizers", key, ResolvedTokenizer, lambda: _from_gguf(config.model, folder))
    resolved = folder_tokenizer(config.tokenizer or config.model, folder, embeds=config.task == "embed")
    if config.vision and (stated := _processor_template(folder)):  # The tokenizer's own may know no images.
        templates = {"default": stated} if isinstance(stated, str) else stated
        return msgspec.structs.replace(resolved, chat_templates=templates)
    return resolved


def folder_tokenizer(name: str, folder: Path, embeds: bool = False) -> ResolvedTokenizer:
    """Return the tokenizer whose files are in a folder, or raise `StartError`."""
    digest = xxhash.xxh3_128(version("transformers").encode())
    for source in _source_files(folder):
        digest.update(source.name.encode() + xxhash.xxh3_128_digest(source.read_bytes()))
    key = [FORMAT_VERSION, digest.hexdigest(), embeds]
    return cached_value("tokenizers", key, ResolvedTokenizer, lambda: _resolve(name, folder, embeds))


def tokenizer_json(config: EngineConfig) -> str:
    """Return the tokenizer in the format of the `tokenizers` library."""
    return prepare_tokenizer(config).json


def _from_gguf(name: str, path: Path) -> ResolvedTokenizer:
    from llm_engine.checkpoint.gguf.header import read_header
    from llm_engine.checkpoint.gguf.metadata import Metadata
    from llm_engine.checkpoint.gguf.tokenizer import build_tokenizer, chat_templates, special_tokens

    metadata = Metadata(name, read_header(path, name).metadata)
    return ResolvedTokenizer(build_tokenizer(metadata).to_str(), special_tokens(metadata), chat_templates(metadata))


def _resolve(name: str, folder: Path, embeds: bool) -> ResolvedTokenizer:
    from transformers import AutoTokenizer

    remedy = "give --tokenizer a hub id or a folder that has a tokenizer.json"
    try:
        with _without_byte_order_marks(folder) as clean:
            if tekken.is_only_tokenizer(clean):
                loaded = tekken.load(clean)
            else:  # mistral-common's own tokenizer has no backend that the `tokenizers` library can load.
                loaded = AutoTokenizer.from_pretrained(
                    clean, local_files_only=True, trust_remote_code=False, mistral_format=False
                )
            backend = loaded.backend_tokenizer
            tekken.correct_splitting(backend, clean)
    except Exception as error:  # Transformers raises many types, and the `tokenizers` library a bare Exception
        cause = " ".join(str(error).split())[:200]
        raise StartError(f"cannot load the tokenizer of {name} ({cause}); {remedy}") from error
    # Given no tokenizer files, Transformers builds one of special tokens alone.
    if not backend.get_vocab().keys() - set(loaded.all_special_tokens):
        raise StartError(f"{name} has no tokenizer files; {remedy}")
    backend.no_truncation()
    backend.no_padding()
    if embeds:  # To a model that generates, the same setting is a leftover of training, and would end every prompt.
        _add_bos_and_eos(backend, folder, loaded.bos_token_id, loaded.eos_token_id)
    templates = loaded.chat_template or _processor_template(folder) or tekken.chat_template(folder) or {}
    return ResolvedTokenizer(
        json=backend.to_str(),
        special_tokens={name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        gives_token_types="token_type_ids" in loaded.model_input_names,
    )


def _add_bos_and_eos(backend: tokenizers.Tokenizer, folder: Path, bos_id: int | None, eos_id: int | None) -> None:
    """Follow `add_bos_token` and `add_eos_token` where tokenizer.json lacks them, as Transformers did before 5.

    A model that pools its last token was trained with the end token there.
    """
    stated, encoded = optional_json(folder / "tokenizer_config.json"), backend.encode("a")
    text_indices = [index for index, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
    if not text_indices:
        return
    before, after = encoded.ids[: text_indices[0]], encoded.ids[text_indices[-1] + 1 :]
    if stated.get("add_bos_token") and bos_id is not None and not before:
        before = [bos_id]
    if stated.get("add_eos_token") and eos_id is not None and not after:
        after = [eos_id]
    groups = [
        {"id": name, "ids": ids, "tokens": list(map(backend.id_to_token, ids))}
        for name, ids in (("before", before), ("after", after))
    ]
    backend.post_processor = tokenizers.processors.TemplateProcessing("before $A after", special_tokens=groups)


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """Give a copy of the tokenizer's files without the mark that some editors add, which Transformers cannot read."""
    with TemporaryDirectory() as clean:
        for source in _source_files(folder):
            copy = clean / source.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield Path(clean)


def _source_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in SOURCE_FILES for path in folder.glob(pattern) if path.is_file()})


def _processor_template(folder: Path) -> str | dict[str, str] | None:
    """Return the chat template that Transformers' processors would find, where its tokenizers do not look."""
    for path in (folder / "processor_config.json", folder / "chat_template.json"):
        if stated := optional_json(path).get("chat_template"):
            try:
                if isinstance(stated, list):
                    stated = {each["name"]: each["template"] for each in stated}
                return msgspec.convert(stated, str | dict[str, str])
            except (msgspec.ValidationError, TypeError, KeyError):
                raise StartError(f"the chat_template in {path} is not a text; correct it") from None
    return None


class Tokenizer:
    """A thread-safe tokenizer. It gives no text for ids that the model has and it lacks."""

    def __init__(self, json: str) -> None:
        self._backend = tokenizers.Tokenizer.from_str(json)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_chars = len(self.decode(self._anchor))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, and its fast form computes no offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        """Return two texts as one input, with the special tokens around and between them."""
        return self._backend.encode(first, second)

    def start_of(self, text: str, limit: int) -> str:
        """Return a text, or of a long one only as much as still has more than `limit` tokens."""
        while self.surely_exceeds(half := text[: len(text) // 2], limit):
            text = half
        return text

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Tell whether a long text has more than `limit` tokens.

        It counts a slice at a time and gives up early, since encoding takes hundreds of bytes for each token.
        """
        if len(text) <= SLICE_CHARS:
            return False
        starts = range(0, len(text), SLICE_CHARS)
        counts = (len(self.encode(text[start : start + SLICE_CHARS], False)) - SLICE_ERROR_TOKENS for start in starts)
        return any(total > limit for total in accumulate(counts))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what the token adds to a text that has already begun. That may be a part of a character."""
        found = self._bytes.get(token_id)
        if found is None:
            found = self._bytes[token_id] = self._decode_bytes(token_id)
        return found

    def token_text(self, token_id: int) -> str:
        """Return the token's name for a list of logprobs. A part of a character is written as OpenAI writes it."""
        token_bytes = self.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def _decode_bytes(self, token_id: int) -> bytes:
        # Some decoders drop the space that opens a text, so another token goes first.
        text = self._backend.decode([*self._anchor, token_id], skip_special_tokens=False)[self._anchor_chars :]
        if "\ufffd" in text and (entry := self._backend.id_to_token(token_id)):
            if fallback := FALLBACK_BYTE.fullmatch(entry):
                return bytes.fromhex(fallback[1])
            if all(char in _BYTE_OF_CHAR for char in entry):
                return bytes(_BYTE_OF_CHAR[char] for char in entry)
        return text.encode()
