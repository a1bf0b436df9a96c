"""Queue a step's sampling, the copy of its tokens and the next forward pass, and wait for the copy."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.base import NextStep
from llm_engine.backends.torch.attention.base import FedBatch
from llm_engine.sampling.device_sampler import QueuedSampling
from llm_engine.sampling.sampler import LogitTask, SamplerState, SampleTask
from llm_engine.spec.batch import Batch
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token


class TorchOverlap:
    """An `Overlap` that queues everything on one stream, so the next step may reuse the buffer of this one's logits."""

    def __init__(self, device_logits: Callable[[Batch], Tensor]) -> None:
        """`device_logits` queues a step without waiting for the device, and takes a `FedBatch` too."""
        self._device_logits = device_logits
        self._logits = torch.empty(0)  # of the step that was launched last

    @torch.inference_mode()
    def step(
        self, batch: Batch | None, tasks: Sequence[LogitTask], following: NextStep | None
    ) -> list[Token | RequestError]:
        sampling = QueuedSampling(self._device_logits(batch) if batch else self._logits, tasks)
        answers = sampling.answers.to("cpu", non_blocking=True)  # Torch pins the memory for such a copy.
        copied = torch.cuda.current_stream().record_event() if sampling.answers.is_cuda else None
        if following:
            fed = FedBatch(**vars(following.batch), drawn_ids=sampling.token_ids(following.sources))
            self._logits = self._device_logits(fed)
        if copied:
            copied.synchronize()
        return sampling.collect(answers)

    def probe(self, batch: Batch, vocab_size: int, device: torch.device) -> Tensor:
        """Return a batch's logits for the check at start. A decode step's ids are drawn and fed on the device."""
        if len(batch.token_ids) > len(batch.table_rows):
            return self._device_logits(batch)
        token_ids = batch.token_ids.tolist()
        self._logits = torch.nn.functional.one_hot(torch.tensor([0, *token_ids]), vocab_size).float().to(device)
        tasks = [SampleTask(row, SamplerState(Sampling(1), 0, 0)) for row in range(len(self._logits))]
        blank = replace(batch, token_ids=np.zeros_like(batch.token_ids))
        drawn = self.step(None, tasks, NextStep(blank, list(range(1, len(tasks)))))
        if drawn[1:] != list(map(Token, token_ids)):
            raise RuntimeError(f"the tokens {token_ids} reached the host as {drawn[1:]}")
        return self._logits
