"""Measure the CPU time that a worker's Python takes for one decode step of 256 streams. The aim is 2 ms at most.

    python benchmarks/step_overhead.py [--streams N]

A real node serves the streams: its scheduler, step loop, model runner, device sampler and the link's encoding. Only
the model is left out. Its logits are a CPU tensor of 8 tokens, so the sampler's calls into torch cost about their
dispatch alone, as they do on a GPU.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import msgspec
import torch

from cluster.process.garbage_collection import calm_collector
from decode_node.job import DecodeJob
from llm_engine.backends.cuda.overlap import TorchOverlap
from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import KV
from llm_engine.config import EngineConfig
from llm_engine.core.overlap import open_runner
from llm_engine.parallel.cores import CoreShare
from llm_engine.sampling.device_sampler import sample_on_device
from llm_engine.sampling.sampler import LogitTask
from llm_engine.spec.batch import Batch
from llm_engine.spec.precedence import Precedence
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.node import Node
from worker_link import messages as m
from worker_link.stream import Outbox

VOCAB, PROMPT_TOKENS, STEPS, WARM_UP_STEPS = 8, 500, 240, 80
SAMPLINGS = {
    "greedy": Sampling(1000, stop_token_ids=(VOCAB,)),
    "top-p": Sampling(1000, stop_token_ids=(VOCAB,), temperature=0.8, top_p=0.95),
    "top-p, penalties and logprobs": Sampling(1000, temperature=0.8, top_p=0.95, repetition_penalty=1.1, logprobs=0),
}


class LogitsOnly:
    """This `Model` computes nothing, and samples from fixed logits."""

    progress = 0

    def __init__(self, rows: int) -> None:
        self._logits = torch.randn(rows, VOCAB)
        self.overlap = TorchOverlap(self._device_logits)

    @torch.inference_mode()
    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list:
        return sample_on_device(self._device_logits(batch), tasks)

    def _device_logits(self, batch: Batch) -> torch.Tensor:
        return self._logits[: len(batch.logit_rows)]


class TimingLink:
    """This `Link` opens the streams, encodes each frame as the real one does, and notes the CPU time of each step."""

    def __init__(self, opening: list[m.ToWorker]) -> None:
        self.times: list[float] = []
        self._opening, self._done = opening, asyncio.Event()

    async def receive(self) -> list[m.ToWorker]:
        frame, self._opening = self._opening, []
        if not frame:
            await self._done.wait()
        return frame

    def send(self, messages: list[Any]) -> None:
        msgspec.msgpack.encode(messages)
        if isinstance(messages[0], m.StreamedToken):
            self.times.append(time.process_time())
        if len(self.times) > WARM_UP_STEPS + STEPS:
            self._done.set()

    def close(self) -> None:
        pass


async def step_ms(sampling: Sampling, streams: int) -> list[float]:
    """Return the mean CPU time of a step in each run of 16, in which every stream fills one block."""
    layout = KVLayout((KV(8, 128),) * 32, "bfloat16")
    config = EngineConfig(
        "", "", "", "bfloat16", None, layout, VOCAB, (), "cuda", "reference", "", "",
        max_model_len=2048, token_budget=64 * streams, max_num_seqs=streams, num_blocks=128 * streams,
    )  # fmt: skip
    node = Node(config, open_runner(config, LogitsOnly(streams)), None, CoreShare(1), [DecodeJob])
    opening: list[m.ToWorker] = []
    for index in range(streams):
        prompt = [1] * (PROMPT_TOKENS + index % 16)
        request = EngineRequest(str(index), prompt, replace(sampling, seed=index), cache_salt=str(index))
        opening += [
            m.Open(index, request, [], Precedence(due_s=index), 0, "frontend", index),
            m.Resume(index, [(0, 1)]),
        ]
    link, running = TimingLink(opening), asyncio.create_task(node.run())
    node.frontends.outboxes["frontend"] = Outbox(link)
    await node.serve(link)
    running.cancel()
    await asyncio.wait([running])
    times = link.times[WARM_UP_STEPS::16]
    return [1e3 * (end - start) / 16 for start, end in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=256)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    calm_collector()
    for name, sampling in SAMPLINGS.items():
        times = asyncio.run(step_ms(sampling, arguments.streams))
        print(f"{name:32}best {min(times):.2f} ms, median {statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()
