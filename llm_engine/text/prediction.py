"""A prediction is the text that a client expects as the answer. It serves as a draft, and so changes no token."""

from collections.abc import Mapping
from typing import Any

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.text import limits
from llm_engine.text.tokenizer import Tokenizer

Prediction = str | Mapping[str, Any]
"""A prediction is plain text, or has OpenAI's form: `{"type": "content", "content": TEXT_OR_PARTS}`."""

_CHARS_PER_TOKEN = 8  # Few texts have more, so cutting by this loses next to nothing that would fit.


def prediction_text(prediction: Prediction) -> str:
    """Return the text of a prediction. Whatever else an object holds could not be a draft, and is left out."""
    if not isinstance(prediction, str | Mapping):
        raise RequestError("invalid_request", "prediction must be text, or an object with `content`", "prediction")
    content = prediction if isinstance(prediction, str) else prediction.get("content")
    if isinstance(content, list | tuple):
        texts = (part.get("text") for part in content if isinstance(part, Mapping))
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def prediction_token_ids(prediction: Prediction, tokenizer: Tokenizer, config: EngineConfig) -> tuple[int, ...]:
    """Tokenize as much of a prediction as the model's length could hold, if the engine has a use for it."""
    text = prediction_text(prediction)[: _CHARS_PER_TOKEN * config.max_model_len]
    limits.check_unicode(text, "prediction")
    if not (text and config.speculate):
        return ()
    token_ids = tokenizer.encode(text, add_special_tokens=False)[: config.max_model_len]
    return tuple(token_id for token_id in token_ids if token_id < config.vocab_size)
