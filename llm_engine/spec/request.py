"""The one record of a request. The frontend builds it, and it reaches the scheduler whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_engine.spec.chain import TokenChain
from llm_engine.spec.images import PromptImage
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.sampling import Sampling


@dataclass(frozen=True)
class EngineRequest:
    """A request is one tokenized and valid prompt: it and `sampling.max_tokens` fit the model's length."""

    id: str  # made by the router, never by the client; empty in an offline batch
    prompt_token_ids: list[int]
    sampling: Sampling
    n: int = 1  # the number of samples
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    timeout_s: float | None = None  # the client's deadline; the cluster's own applies too
    label: str | None = None  # the client's X-Request-Id, for the log
    prediction_token_ids: tuple[int, ...] = ()  # what the client expects the output to be; it only serves as a draft
    adapter: str = ""  # the id of a LoRA adapter's content; empty for the base model
    pool_from: int | None = None  # for an embedding: the first position whose hidden state is pooled
    second_type_from: int | None = None  # for a pair: the first position whose token type is 1, and not 0
    key_name: str | None = None  # the name of the API key, by which usage is counted
    cache_tenant: str = ""  # whose caches it uses; empty if all callers share them
    shared_tokens: int = 0  # the length of the pinned or warmed prefix that it starts with, whose KV is everybody's
    tenant: str = ""  # whose share of the cluster it uses; empty on a cluster without API keys
    fairness_id: str = ""  # which part of that share
    objectives: Objectives = field(default_factory=Objectives)  # its own, which go before the cluster's
    call_id: str = ""  # set if its client's call has other prompts too; a tenant's limits count them as one
    call_tokens: int = 0  # the prompt tokens of that whole call
    call_backlog: int = 0  # the inputs of that call that its frontend still held back when it submitted this one
    deployment: str = ""  # the id of the deployment that its model's name pointed to when it arrived
    images: tuple[PromptImage, ...] = ()  # in the order of their positions

    def chain(self, token_ids: Sequence[int]) -> TokenChain:
        """Return the chain that names the KV of `token_ids`, which begin with the prompt."""
        return TokenChain(token_ids, self.cache_salt, self.adapter, self.cache_tenant, self.shared_tokens, self.images)

    @property
    def takes_prefix_hits(self) -> bool:
        """Tell whether cached KV can stand in for the prompt, because only its last position's result is needed."""
        return self.sampling.prompt_logprobs is None and self.pool_from in (None, len(self.prompt_token_ids) - 1)
