"""What the scheduler works on: sequences, and KV that is set aside for sequences to come."""

from dataclasses import dataclass, field

from llm_engine.cache.allocator import Tables
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.sampling import Sampling, Token


@dataclass(eq=False)
class Hold:
    """KV that no running sequence owns: a reservation, or what a sequence left for its successors."""

    tables: Tables | None  # None once it is used up, or has yielded to running sequences
    imminent: bool = False  # its sequences are about to be added, so it yields only to running ones
    waiters: int = 0  # waiting sequences that start from it


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then the output
    chain: TokenChain  # over `token_ids`
    prompt_len: int
    sampling: Sampling
    samples: tuple[int, ...]  # the indexes to draw for; a prefill draws all its first tokens from one row
    order: float = 0.0  # lower is admitted sooner and preempted later
    keep: bool = False  # a prefill whose KV is left in `hold`
    alone: bool = False  # shares no step, so that a crash can be pinned on it
    hold: Hold | None = None  # where it starts from, if that beats the prefix cache
    computed_before: int = 0  # tokens that were computed once already, here or elsewhere
    prompt_logprobs: list[Token] = field(default_factory=list)
    # While it runs:
    tables: Tables | None = None
    row: int = -1
    is_prefill: bool = field(init=False)  # a prefill ends with its first tokens

    def __post_init__(self) -> None:
        self.is_prefill = len(self.token_ids) == self.prompt_len

    @property
    def first_unscored(self) -> int:
        """The first position whose logits are still needed."""
        if self.is_prefill and self.sampling.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1


@dataclass(frozen=True)
class Origin:
    """The tokens that sequences start from: a prompt, or a prompt and some output."""

    token_ids: list[int]
    chain: TokenChain
    prompt_len: int
    sampling: Sampling
    order: float = 0.0
    alone: bool = False

    def prefill(self, n: int, keep: bool, hold: Hold | None = None) -> Sequence:
        """The sequence that computes the prompt and draws the first token of `n` samples."""
        samples = tuple(range(n if self.sampling.max_tokens else 0))
        return Sequence(
            self.token_ids, self.chain, self.prompt_len, self.sampling, samples, self.order, keep, self.alone, hold
        )

    def resume(self, sample: int, token_id: int, hold: Hold | None) -> Sequence:
        """The sequence that goes on after `token_id`. All KV before that token was computed somewhere."""
        token_ids = [*self.token_ids, token_id]
        return Sequence(
            token_ids,
            self.chain.fork(token_ids),
            self.prompt_len,
            self.sampling,
            (sample,),
            self.order,
            alone=self.alone,
            hold=hold,
            computed_before=len(self.token_ids),
        )
