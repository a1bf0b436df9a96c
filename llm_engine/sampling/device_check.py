"""The check, at a worker's start, that the device sampler agrees with the host's."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from llm_engine.sampling.device_sampler import sample_on_device
from llm_engine.sampling.sampler import LogitTask, SamplerState, SampleTask, ScoreTask, sample
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, Token, TokenMask, TokenRules

logger = logging.getLogger("clusterctl.worker")

TensorSampler = Callable[[Tensor, Sequence[LogitTask]], list[Token | RequestError]]

EVERY_FEATURE = Sampling(
    max_tokens=9,
    temperature=0.9,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.3,
    presence_penalty=0.5,
    frequency_penalty=0.25,
    logit_bias=((3, 20.0), (2, 30.0), (6, 40.0)),
    min_tokens=8,
    stop_token_ids=(2,),
    logprobs=20,
    grammar="",
    token_rules=TokenRules(barred=((6,),)),
)
_VOCAB = 2000


def sample_on_host(logits: Tensor, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
    return sample(logits.float().cpu().numpy(), tasks)


def choose_sampler(device: torch.device) -> TensorSampler:
    """Return the device sampler for a GPU, unless it fails or samples other tokens there. This also warms it up."""
    return sample_on_host if device.type == "cpu" else checked_sampler(device)


def checked_sampler(device: torch.device) -> TensorSampler:
    """Return the device sampler if it agrees with the host's on this device, or else the host's with a warning."""
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (6, _VOCAB)).astype(np.float32))
    logits[5, 7] = torch.nan
    try:
        on_device = _numbers(sample_on_device(logits.to(device), _tasks()))
        np.testing.assert_allclose(on_device, _numbers(sample_on_host(logits, _tasks())), rtol=0, atol=1e-4)
    except Exception as error:
        logger.warning("tokens are sampled on the host, which is slow, since the GPU failed its check: %r", error)
        return sample_on_host
    return sample_on_device


def _tasks() -> list[LogitTask]:
    def task(row: int, sampling: Sampling) -> SampleTask:
        mask = None if sampling.grammar is None else TokenMask(b"\x5d" * (_VOCAB // 8))
        return SampleTask(row, SamplerState.after(replace(sampling, seed=row), 0, [3, 4, 4, 5], 1), mask)

    greedy, top_p = Sampling(9), Sampling(9, temperature=1.5, top_p=0.9)
    samplings = [greedy, top_p, EVERY_FEATURE, replace(EVERY_FEATURE, temperature=0), greedy, top_p]
    return [ScoreTask(0, 7, 3), *(task(row, sampling) for row, sampling in enumerate(samplings))]


def _numbers(results: list[Token | RequestError]) -> list[float]:
    tokens = [each if isinstance(each, Token) else Token(-1) for each in results]
    return [number for token in tokens for pair in [(token.id, token.logprob or 0), *token.top] for number in pair]
