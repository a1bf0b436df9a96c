"""A CUDA graph replays all the launches of a decode step at once. There is one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.config import EngineConfig
from llm_engine.spec.batch import Batch

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 513, 32))


class DecodeGraphs:
    """The graphs share their input buffer, their output buffer and their working memory."""

    def __init__(self, config: EngineConfig, attention: TritonAttention, step: Callable[[], Tensor]) -> None:
        """Capture `step`, which returns the logits of every token of the batch that `attention` has begun."""
        self.sizes = sorted({min(size, config.max_num_seqs) for size in _BUCKETS})
        self._buffer = attention.buffer
        self._logits = torch.empty(self.sizes[-1], config.vocab_size, dtype=torch.float32, device=config.device)
        self._replays: dict[int, Callable[[], object]] = {}
        recorder = GraphRecorder()
        for size in reversed(self.sizes):  # The smaller graphs then fit in the memory of the largest.

            def run(size: int = size) -> None:
                self._logits[:size] = step()

            attention.begin(Batch.warm_up(len(config.layout.groups)), padding=size - 1)
            self._replays[size] = recorder.capture(run)

    def covers(self, batch: Batch) -> bool:
        """Tell whether each sequence has one token, and a bucket holds them all."""
        return len(batch.token_ids) == len(batch.table_rows) <= self.sizes[-1]

    def run(self, batch: Batch) -> Tensor:
        """Queue the step, padded to its bucket, and return its logits."""
        sequences = len(batch.table_rows)
        size = self.sizes[bisect_left(self.sizes, sequences)]
        self._buffer.load(batch, padding=size - sequences)
        self._replays[size]()
        if len(batch.logit_rows) == sequences:
            return self._logits[:sequences]
        return self._logits.index_select(0, self._buffer.inputs().logit_rows)


class GraphRecorder:
    """Captures graphs that never run at the same time, and so can share one memory pool."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, run: Callable[[], None]) -> Callable[[], object]:
        """Return a function that repeats the launches of `run`."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # Kernels cannot be compiled or loaded during a capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
        return graph.replay
