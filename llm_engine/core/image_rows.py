"""What the images of a step's sequences change in its batch: embeddings, positions, and what a token sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, BatchImages, Ints
from llm_engine.spec.images import PromptImage, Vision
from llm_engine.spec.request import EngineRequest


class SequenceImages(NamedTuple):
    request: EngineRequest
    embeddings: Mapping[bytes, bytes]  # by digest, of the images that the step reaches


def with_images(batch: Batch, sequences: Sequence[SequenceImages], vision: Vision) -> Batch:
    """Return the batch with what the images of its sequences add, if they add anything to this step."""
    rotary_positions = np.tile(batch.positions, (3, 1))
    last_seen = batch.positions.copy()
    rows: list[Ints] = []
    embeddings: list[Floats] = []
    for (request, own), first, stop in zip(sequences, batch.query_starts, batch.query_starts[1:], strict=False):
        if not request.images:
            continue
        start, end = int(batch.positions[first]), int(batch.positions[stop - 1]) + 1
        if vision.rotary_axes:
            rotary_positions[:, first:stop] = grid_positions(request.images, start, end)
        for image in request.images:
            if image.start < end and start < image.end:
                tokens = np.array(request.prompt_token_ids[image.start : image.end])
                positions = image.start + np.flatnonzero(tokens == vision.token_id)
                taken = slice(*np.searchsorted(positions, (start, end)))
                rows.append((positions[taken] - start + first).astype(np.int32))
                embeddings.append(_embedding_rows(own[image.digest], taken, vision))
                if vision.bidirectional != "never":
                    last_seen[rows[-1]] = image.end - 1
    if not (rows or vision.rotary_axes):
        return batch
    all_rows = np.concatenate([np.empty(0, np.int32), *rows])
    all_embeddings = np.concatenate([_embedding_rows(b"", slice(0), vision), *embeddings])
    token_ids = batch.token_ids.copy()
    token_ids[all_rows] = vision.stand_in_id
    images = BatchImages(all_rows, all_embeddings, rotary_positions, last_seen)
    return replace(batch, token_ids=token_ids, images=images)


def grid_positions(images: Sequence[PromptImage], start: int, end: int) -> Ints:
    """Return the rotary positions of these tokens, [3 (time, row, column), tokens], as Qwen's M-RoPE counts them.

    An image's tokens share one time, and count their rows and columns from it. The text goes on after its longer side.
    """
    indices = np.arange(start, end, dtype=np.int32)
    positions = np.tile(indices, (3, 1))
    skipped = 0
    for image in images:
        if start < image.end and image.start < end:
            inside = (indices >= image.start) & (indices < image.end)
            row, column = np.divmod(indices[inside] - image.start, image.columns)
            positions[:, inside] = image.start - skipped + np.stack([np.zeros_like(row), row, column])
        saved = image.tokens - max(image.columns, image.tokens // image.columns)
        positions[:, max(0, image.end - start) :] -= saved
        skipped += saved
    return positions


def _embedding_rows(data: bytes, rows: slice, vision: Vision) -> Floats:
    """Return some rows of an image's embeddings in float32."""
    shape = -1, 1 + vision.deep_layers, vision.hidden_size
    if vision.dtype == "float32":
        return np.frombuffer(data, np.float32).reshape(shape)[rows]
    return (np.frombuffer(data, np.uint16).reshape(shape)[rows].astype(np.uint32) << 16).view(np.float32)
