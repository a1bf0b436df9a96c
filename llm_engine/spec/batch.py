"""A model takes a `Batch` at each step, and keeps the KV that it computes in a `KVPool`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
PROBE_TOKENS = 400
"""A model on a GPU checks itself at start in the blocks of this many tokens, if its pool has them."""
STAGING_BYTES = 512 << 20
"""A pool on a GPU pins this much of the host's memory at start. Torch would round any other size up to a power of 2."""
STAGING_BUFFER_BYTES = 32 << 20
"""That memory is divided into buffers of this size, or of the size of a chunk if that is larger."""


class States(NamedTuple):
    """Where the recurrent state of each sequence of a batch lies, and how far the step takes it.

    A state is read unless its sequence starts at position 0, and is written in place.
    """

    blocks: Ints  # [sequences, the layout's `state_blocks`]
    # [sequences]: how many of its last tokens may yet be taken back, and so enter the state only by `accept`
    tentative: Ints

    @classmethod
    def null(cls, sequences: int, state_blocks: int) -> "States":
        """Return states that lie in the null block, for a step that only warms a model up."""
        return cls(np.zeros((sequences, state_blocks), np.int32), np.zeros(sequences, np.int32))


class BatchImages(NamedTuple):
    """What images change in a step. The step holds all the rest of an image whose tokens see each other."""

    rows: Ints  # the batch's image tokens, ascending
    embeddings: NDArray[np.float32]  # [rows, 1 + deep layers, hidden_size]
    rotary_positions: Ints  # [3 axes, tokens]; a text token has the same on each
    last_seen: Ints  # [tokens]: the last position that each sees in a layer that is bidirectional


@dataclass(frozen=True)
class Batch:
    """A batch holds the new tokens of several sequences, one sequence after another."""

    token_ids: Ints  # [tokens], at most the token budget
    positions: Ints  # [tokens], consecutive within a sequence
    query_starts: Ints  # [sequences + 1]: where each sequence's tokens begin
    table_rows: Ints  # [sequences]: each sequence's row of `block_tables`
    # [max_num_seqs, groups, blocks of the longest sequence]; the same array at every step.
    # An entry outside a sequence's window or beyond its end may be stale, and must not be used.
    block_tables: Ints
    logit_rows: Ints  # [rows]: the tokens whose logits are wanted, ascending; none to all of them
    states: States | None = None  # Without them, a recurrent model keeps its state in the null block.
    adapters: tuple[str, ...] = ()  # [sequences]: each one's LoRA adapter, or ""; empty if none has one
    token_types: Ints | None = None  # [tokens], for an encoder; None if all are 0
    images: BatchImages | None = None

    @classmethod
    def warm_up(cls, groups: int) -> "Batch":
        """Return a batch of one token whose KV goes to the null block, so that running it harms no sequence."""
        zero = np.zeros(1, np.int32)
        return cls(zero, zero, np.arange(2, dtype=np.int32), zero, np.zeros((1, groups, 1), np.int32), zero)


class KVPool(Protocol):
    """A pool holds the paged KV of one model. A token's slot is its block * block_size + its offset in the block.

    `read` and `write` run on other threads during a step, on slots that the step does not write. Their
    bytes are [layers of the group, 2 (K, V), heads, tokens, the layout's `row_size`], in its `kv_dtype`.
    Latents have one plane in place of those two.
    For the layout's `state_group` the slots are the blocks of one state, and the bytes are [heads, layers, its floats].
    """

    def read(self, group: int, slots: Ints, heads: range, out: memoryview) -> bool:
        """Copy the slots into `out`, and say whether every value is finite."""

    def write(self, group: int, slots: Ints, heads: range, data: memoryview) -> None:
        """Fill the slots from `data`, which may be read-only. A token whose slot is -1 is skipped."""

    def copy_block(self, source: int, target: int) -> None:
        """Copy all the KV of one block into another."""

    def discard(self, runs: Sequence[range]) -> None:
        """Give the memory of these runs of blocks back to the host. They are all that is out of use, for now."""


class ChunkSlots(NamedTuple):
    """Where a chunk lies in a pool, as the arguments of `KVPool.read` do."""

    group: int
    slots: Ints
    heads: range


class StagedChunks(Protocol):
    """Staged chunks lie side by side in pinned host memory, and cross to or from a GPU in one copy."""

    @property
    def payloads(self) -> list[memoryview]:
        """Each chunk has its bytes here, in the order of `KVPool.read`."""

    def gather(self) -> list[bool]:
        """Fill the payloads from the pool, and say of each whether all its values are finite."""

    def scatter(self, chosen: Sequence[int]) -> None:
        """Write the payloads with these indexes into the pool. A token whose slot is -1 is skipped."""

    def close(self) -> None:
        """Give the buffer back. The payloads must not be used afterwards."""


@runtime_checkable
class StagingKVPool(Protocol):
    """A pool with these members may be able to move many chunks at once, under the rules of `read` and `write`."""

    @property
    def staging_buffers(self) -> int:
        """How many results of `stage` can be open at once. With 0, it stages nothing."""

    def stage(self, chunks: Sequence[ChunkSlots]) -> StagedChunks | None:
        """Wait for a buffer, which the chunks must fit, or return None if they must go through `read` and `write`."""
