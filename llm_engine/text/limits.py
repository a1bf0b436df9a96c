"""The limits on what one request may hold, over any API. docs/http.md lists them."""

from llm_engine.spec.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20
MAX_IMAGE_BODY_BYTES = 32 * 2**20  # where a model takes images; likewise for those at one request's URLs
MAX_REQUEST_PIXELS = 2**30  # of all its images. A hundred 4K screenshots fit.
MAX_JSON_DEPTH = 64
MAX_JSON_PARTS = 2**18  # brackets and keys, each of which becomes an object while the event loop waits
MAX_CONVERTED_TOKENS = 2**18  # to tokenize or detokenize, unless the model's length is greater
MAX_PROMPTS = 128
MAX_INPUTS = 2048  # to embed or to rerank in one call
MAX_QUERY_TOKENS = 2**22  # of a query, times the documents, each of which has its copy
MAX_QUERY_CHARS = 2**25  # likewise, where a template writes each copy as text
MAX_SAMPLES = 128
MAX_CHOICES = 512  # prompts times samples
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_TOOLS = 2048
MAX_LABEL_CHARS = 256  # a cache salt or a client's request id
MAX_PRIORITY = 2**31 - 1


def check_count(count: int, limit: int, what: str, param: str) -> None:
    """Refuse the parameter `param` if it has more than `limit` of `what`."""
    if count > limit:
        raise RequestError("invalid_request", f"{param} has {count:,} {what} but the limit is {limit:,}", param)


def check_depth(value: object, param: str) -> None:
    """Refuse free-form JSON that is nested deeply enough to trouble whatever walks it next."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(param)


def too_deep(param: str | None) -> RequestError:
    message = f"{param or 'the request'} is nested more than {MAX_JSON_DEPTH} levels deep; flatten it"
    return RequestError("invalid_request", message, param)


def check_unicode(text: str, param: str) -> None:
    """Refuse text that cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("invalid_request", f"{param} holds a lone surrogate; send valid Unicode", param) from None
