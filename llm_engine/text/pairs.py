"""Join a query and each document into one input of a reranker, as sentence-transformers' `CrossEncoder` does."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError, StartError
from llm_engine.text import limits
from llm_engine.text.request import Chat
from llm_engine.text.template import ChatTemplate
from llm_engine.text.tokenizer import ResolvedTokenizer, Tokenizer


class Pair(NamedTuple):
    token_ids: list[int]
    second_type_from: int | None = None  # as in `EngineRequest`


class Pairs(NamedTuple):
    """The pairs of one request, before they are tokenized."""

    prompt: str
    query: str
    documents: Sequence[str]
    max_tokens: int  # of a whole pair
    max_document_tokens: int | None


class TokenizerPairs:
    """Pairs in the tokenizer's own form, such as `[CLS] query [SEP] document [SEP]`."""

    def __init__(self, name: str, tokenizer: Tokenizer, gives_token_types: bool) -> None:
        self._tokenizer = tokenizer
        sample = tokenizer.encode_pair("a", "a")
        length = len(tokenizer.encode("a", add_special_tokens=False))
        text_places = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        if not length or len(text_places) != 2 * length:
            raise StartError(f"the tokenizer of {name} cannot join two texts; give another with --tokenizer")
        first, second = text_places[0], text_places[length]
        self._before = sample.ids[:first]
        self._between = sample.ids[first + length : second]
        self._after = sample.ids[second + length :]
        # How many tokens of the type 0 there are besides the query's, if the rest are of the type 1.
        self._first_type = sample.type_ids.index(1) - length if gives_token_types and 1 in sample.type_ids else None

    def encode(self, pairs: Pairs) -> Iterator[Pair]:
        query = _query_ids(self._tokenizer, pairs.prompt + pairs.query, pairs)
        num_special = len(self._before) + len(self._between) + len(self._after)
        if (room := pairs.max_tokens - num_special) < 2:
            message = f"a pair needs at least {num_special + 2} tokens, but the limit is {pairs.max_tokens}; raise it"
            raise RequestError("invalid_request", message, "truncate_prompt_tokens")
        for text in pairs.documents:
            document = self._tokenizer.encode(text, add_special_tokens=False)[: pairs.max_document_tokens]
            query_length, document_length = longest_first(len(query), len(document), room)
            token_ids = self._before + query[:query_length] + self._between + document[:document_length] + self._after
            yield Pair(token_ids, None if self._first_type is None else self._first_type + query_length)


class TemplatePairs:
    """Pairs that the checkpoint's chat template writes, from messages with the roles `query` and `document`."""

    def __init__(self, name: str, tokenizer: Tokenizer, template: ChatTemplate, variables: dict[str, object]) -> None:
        self._tokenizer, self._template, self._variables = tokenizer, template, dict(variables)
        self._opens_answer = bool(self._variables.pop("add_generation_prompt", False))
        try:
            rendered = self._render("", "first-text", "second-text")
        except RequestError:
            rendered = ""
        if not ("first-text" in rendered and "second-text" in rendered):
            raise StartError(
                f"{name} gives a score, but its chat template does not write messages with the roles query and "
                "document, so it may be a reward model; use a reranker, or put such a template in chat_template.jinja"
            )

    def encode(self, pairs: Pairs) -> Iterator[Pair]:
        tokenizer = self._tokenizer
        query = self._shortened(pairs.query, pairs.max_tokens + 1)
        _query_ids(tokenizer, query, pairs)
        copied_chars = len(query) * len(pairs.documents)
        limits.check_count(copied_chars, limits.MAX_QUERY_CHARS, "characters over all the documents", "query")
        # The template's end stays in a pair that is cut, since the model gives its answer there.
        ending = common_suffix(*(tokenizer.encode(self._render(pairs.prompt, a, a), False) for a in ("a", "1")))
        for text in pairs.documents:
            document = self._shortened(text, pairs.max_document_tokens) if pairs.max_document_tokens else text
            token_ids = tokenizer.encode(self._render(pairs.prompt, query, document), add_special_tokens=False)
            yield Pair(cut_before(ending, token_ids, pairs.max_tokens))

    def _shortened(self, text: str, max_tokens: int) -> str:
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.decode(token_ids[:max_tokens]) if len(token_ids) > max_tokens else text

    def _render(self, prompt: str, query: str, document: str) -> str:
        system = [{"role": "system", "content": prompt}] if prompt else []
        messages = [*system, {"role": "query", "content": query}, {"role": "document", "content": document}]
        chat = Chat(messages, template_kwargs=self._variables, add_generation_prompt=self._opens_answer)
        return self._template.render(chat, messages, [])


def pair_encoder(
    config: EngineConfig, resolved: ResolvedTokenizer, tokenizer: Tokenizer
) -> TokenizerPairs | TemplatePairs:
    """Return what writes a reranker's pairs, or raise StartError."""
    assert config.pooling
    if (variables := config.pooling.chat_template_kwargs) is None:
        return TokenizerPairs(config.model, tokenizer, resolved.gives_token_types)
    template = ChatTemplate(resolved.chat_templates.get("default", ""), resolved.special_tokens)
    return TemplatePairs(config.model, tokenizer, template, variables)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens of two texts stay in `room`. The longer gives way, until both have half."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def common_suffix(first: list[int], second: list[int]) -> list[int]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]


def cut_before(ending: list[int], token_ids: list[int], length: int) -> list[int]:
    """Cut tokens that end with `ending` to `length`, and keep that ending."""
    ending = ending[-length:]
    return token_ids if len(token_ids) <= length else token_ids[: length - len(ending)] + ending


def _query_ids(tokenizer: Tokenizer, query: str, pairs: Pairs) -> list[int]:
    """Return a query's tokens, or refuse it if its copies in all the pairs would be too many."""
    token_ids = tokenizer.encode(query, add_special_tokens=False)
    copied_tokens = min(len(token_ids), pairs.max_tokens) * len(pairs.documents)
    limits.check_count(copied_tokens, limits.MAX_QUERY_TOKENS, "tokens over all the documents", "query")
    return token_ids
