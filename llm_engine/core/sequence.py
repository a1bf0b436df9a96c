"""The scheduler works on these records: sequences, and KV that is set aside for sequences to come."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from llm_engine.cache.allocator import BlockTables
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling, Token, TokenMask


@dataclass(eq=False)
class KVReservation:
    """A reservation is KV that no running sequence owns: blocks for a transfer, or those that a sequence left."""

    tables: BlockTables | None  # None once it is used up, or was evicted for running sequences
    imminent: bool = False  # its sequences are about to be added, so it is evicted only for running ones
    waiters: int = 0  # waiting sequences that start from it


@dataclass(eq=False, slots=True)
class Sequence:
    """A sequence is one row of the batch: either a request's prefill, or the decoding of one of its samples."""

    request: EngineRequest
    token_ids: list[int]  # the prompt, then the output
    chain: TokenChain  # over `token_ids`
    samples: tuple[int, ...]  # the indexes to draw for; a prefill draws all its first tokens from one row
    order: float = 0.0  # lower is admitted sooner and preempted later
    isolated_until: int = 0  # it shares no step until it has this many tokens
    keep: bool = False  # a prefill whose KV is left in `reservation`
    reservation: KVReservation | None = None  # where it starts from, if that beats the prefix cache
    computed_before: int = 0  # tokens that were computed once already, here or elsewhere
    prompt_logprobs: list[Token] = field(default_factory=list)
    mask: TokenMask | None = None  # for its next token, if it has a grammar
    # These two are set while it runs.
    tables: BlockTables | None = None
    row: int = -1
    is_prefill: bool = field(init=False)  # a prefill ends with its first tokens
    prompt_len: int = field(init=False)
    sampling: Sampling = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_len, self.sampling = len(self.request.prompt_token_ids), self.request.sampling
        self.is_prefill = len(self.token_ids) == self.prompt_len

    @property
    def alone(self) -> bool:
        """Tell whether it must have its steps to itself, so that a crash can be blamed on it."""
        return len(self.token_ids) < self.isolated_until

    @property
    def needs_mask(self) -> bool:
        """Tell whether it has a grammar, and nobody has yet started on the mask for its next token."""
        return self.sampling.grammar is not None and self.mask is None and bool(self.samples)

    @property
    def awaits_mask(self) -> bool:
        """Tell whether it must sit steps out, because its mask has missed one and is still not ready."""
        return self.mask is not None and self.mask.missed and self.mask.value is None

    @property
    def first_unscored(self) -> int:
        """Return the first position whose logits are still needed, or whose hidden state is pooled."""
        if self.request.pool_from is not None:
            return self.request.pool_from
        if self.is_prefill and self.sampling.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1


class SequenceGroup:
    """A group makes the sequences of one request. They start from its prompt, and from any output made elsewhere."""

    def __init__(
        self, request: EngineRequest, output_token_ids: Iterable[int] = (), order: float = 0.0, isolated_until: int = 0
    ) -> None:
        self.request, self.token_ids = request, [*request.prompt_token_ids, *output_token_ids]
        self.chain = request.chain(self.token_ids)
        self._order, self._isolated_until = order, isolated_until

    def prefill(self, keep: bool, reservation: KVReservation | None = None) -> Sequence:
        """Make the sequence that computes the prompt and draws the first token of every sample."""
        request = self.request
        samples = tuple(range(request.n if request.sampling.max_tokens else 0))
        return Sequence(
            request, self.token_ids, self.chain, samples, self._order, self._isolated_until, keep, reservation
        )

    def resume(self, sample: int, token_id: int, reservation: KVReservation | None) -> Sequence:
        """Make the sequence that goes on after `token_id`. All KV before that token was computed somewhere."""
        token_ids = [*self.token_ids, token_id]
        return Sequence(
            self.request,
            token_ids,
            self.chain.fork(token_ids),
            (sample,),
            self._order,
            self._isolated_until,
            reservation=reservation,
            computed_before=len(self.token_ids),
        )
