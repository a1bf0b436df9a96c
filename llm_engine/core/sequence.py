"""What the scheduler works on: sequences, and KV that is set aside for sequences to come."""

from collections.abc import Iterable
from dataclasses import dataclass

from llm_engine.cache.allocator import BlockTables
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.images import PromptImage
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Token, TokenMask


@dataclass(eq=False)
class KVReservation:
    """KV that no running sequence owns: blocks for a transfer, or those that a sequence has left."""

    tables: BlockTables | None  # None once it is used up or evicted
    imminent: bool = False  # Its sequences are about to be added, so it is evicted only for running ones.
    num_waiting: int = 0  # the waiting sequences that start from it


class Sequence:
    """One row of the batch: either a request's prefill, or the decoding of one of its samples."""

    def __init__(
        self, group: "SequenceGroup", token_ids: list[int], chain: TokenChain, samples: tuple[int, ...]
    ) -> None:
        self.group = group
        self.request = group.request
        self.sampling = group.request.sampling
        self.precedence = group.precedence
        self.order = group.precedence.order  # Within a tenant, lower is started sooner and preempted later.
        self.isolated_until = group.isolated_until  # It shares no step until it has this many tokens.
        self.token_ids = token_ids  # the prompt, then the output
        self.chain = chain  # the hashes of `token_ids`
        self.samples = samples  # A prefill samples the first token of each of these indices from one row of logits.
        self.prompt_len = len(group.request.prompt_token_ids)
        self.is_prefill = len(token_ids) == self.prompt_len  # A prefill ends with its first tokens.
        self.keep_kv = False  # Such a prefill leaves its KV in `reservation`.
        self.reservation: KVReservation | None = None  # where it starts from, unless the prefix cache has more
        self.computed_before = 0  # tokens that were computed once already, here or elsewhere
        self.prompt_logprobs: list[Token] = []
        self.mask: TokenMask | None = None  # for its next token, if it has a grammar
        self.embeddings: dict[bytes, bytes] = {}  # of images, by digest, until it has computed its prompt
        self.tables: BlockTables | None = None  # set while it runs, as `row` is
        self.row = -1

    @property
    def is_isolated(self) -> bool:
        """Whether it must have its steps to itself, so that a crash can be blamed on it."""
        return len(self.token_ids) < self.isolated_until

    @property
    def needs_mask(self) -> bool:
        """Whether it has a grammar, and the mask for its next token has not been requested yet."""
        return self.sampling.grammar is not None and self.mask is None and bool(self.samples)

    @property
    def awaits_mask(self) -> bool:
        """Whether it must skip steps, because its mask has missed one and is still not ready."""
        return self.mask is not None and self.mask.missed and self.mask.value is None

    @property
    def missing_images(self) -> list[PromptImage]:
        """The images that it has yet to compute, and whose embeddings it lacks. A hit may cover all of them."""
        computed = self.tables.computed if self.tables else 0
        return [each for each in self.request.images if each.end > computed and each.digest not in self.embeddings]

    @property
    def awaits_image(self) -> bool:
        """Whether it must skip steps, because it has come to an image whose embeddings it lacks."""
        return self.tables is not None and any(each.start <= self.tables.computed for each in self.missing_images)

    @property
    def first_needed_logits(self) -> int:
        """The first position whose logits are still needed, or whose hidden state is pooled."""
        if self.request.pool_from is not None:
            return self.request.pool_from
        if self.is_prefill and self.sampling.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1


class SequenceGroup:
    """The maker of one request's sequences. They start from its prompt, and from any output made elsewhere."""

    def __init__(
        self,
        request: EngineRequest,
        output_token_ids: Iterable[int] = (),
        precedence: Precedence | None = None,
        isolated_until: int = 0,
        min_slice: int = 1,
    ) -> None:
        """As the first prompt of a step, it gets `min_slice` tokens even if the step has no time left."""
        self.request, self.precedence = request, precedence or Precedence()
        self.isolated_until, self.min_slice = isolated_until, min_slice
        self.token_ids = [*request.prompt_token_ids, *output_token_ids]
        self.chain = request.chain(self.token_ids)

    def prefill(self, keep: bool, reservation: KVReservation | None = None) -> Sequence:
        """Make the sequence that computes the prompt and the first token of every sample, and may `keep` its KV."""
        num_samples = self.request.n if self.request.sampling.max_tokens else 0
        sequence = Sequence(self, self.token_ids, self.chain, tuple(range(num_samples)))
        sequence.keep_kv = keep
        sequence.reservation = reservation
        return sequence

    def resume(self, sample: int, token_id: int, reservation: KVReservation | None) -> Sequence:
        """Make the sequence that goes on after `token_id`. All KV before that token was computed somewhere."""
        token_ids = [*self.token_ids, token_id]
        sequence = Sequence(self, token_ids, self.chain.fork(token_ids), (sample,))
        sequence.computed_before = len(self.token_ids)
        sequence.reservation = reservation
        return sequence
