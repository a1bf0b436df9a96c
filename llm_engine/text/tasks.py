"""The checks that requests for embeddings and for reranking share, and the refusal of a request for another task."""

from llm_engine.config import EngineConfig, Task
from llm_engine.spec.errors import RequestError
from llm_engine.spec.pooling import Pooling
from llm_engine.text import params

_KINDS: dict[Task, str] = {"generate": "generates text", "embed": "is an embedding model", "rerank": "is a reranker"}
_REFUSALS: dict[Task, str] = {
    "generate": "cannot generate; name a model that generates",
    "embed": "gives no embeddings; name an embedding model that is served",
    "rerank": "cannot rerank; name a reranker that is served",
}


def wrong_task(name: str, config: EngineConfig, asked: Task) -> RequestError:
    return RequestError("invalid_request", f"{name!r} {_KINDS[config.task]}, and {_REFUSALS[asked]}", "model")


def truncation_length(config: EngineConfig, asked: int | None) -> int | None:
    """Return the length that `truncate_prompt_tokens` asks for, if it is set."""
    max_len = config.max_model_len
    if asked is None:
        return None
    subject = "truncate_prompt_tokens, unless it is -1,"
    return max_len if asked == -1 else params.checked_int(asked, "truncate_prompt_tokens", 1, max_len, subject)


def named_prompt(pooling: Pooling, name: str | None) -> str:
    """Return the checkpoint's prompt of this name, or else its default."""
    prompts = pooling.prompts
    if name is not None and name not in prompts:
        known = f"choose from {', '.join(prompts)}" if prompts else "it has none, so leave prompt_name out"
        raise RequestError("invalid_request", f"the model has no prompt {name!r:.80}; {known}", "prompt_name")
    return pooling.default_prompt if name is None else prompts[name]
