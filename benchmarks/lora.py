"""Compare the output tokens/s of 32 streams over 8 LoRA adapters with those of the base model.

    python -m benchmarks.lora [--model ID] [--quantization int8] [--adapters 8] [--rank 16]

The adapters are random, and change every linear layer. The load is the yardstick's `batch` on a default cluster, with
each request for the next adapter in turn. Speculation is off, since its gain depends on what a random adapter writes.
"""

import argparse
import asyncio
import json
import statistics
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
from safetensors.numpy import save_file

from benchmarks.yardstick.workloads import Client, Reply, batch
from clusterctl import Cluster
from llm_engine.checkpoint.lora.content import adaptable_linears
from llm_engine.config import DEFAULT_MODEL, EngineConfig, EngineOptions
from llm_engine.planning.plan import plan_engine

TARGET_PERCENT = 80


class TakingTurns(Client):
    """This client sends each request to the next of several models."""

    def __init__(self, http: aiohttp.ClientSession, models: Sequence[str], seed: int) -> None:
        super().__init__(http, models[0], seed)
        self._clients = cycle([Client(http, model, seed) for model in models])

    async def complete(self, prompt: list[int], tokens: int, after_s: float = 0, into: Reply | None = None) -> Reply:
        return await next(self._clients).complete(prompt, tokens, after_s, into)


def write_adapter(folder: Path, config: EngineConfig, rank: int, seed: int) -> Path:
    """Save a random adapter for every linear layer, as PEFT would."""
    random, tensors = np.random.default_rng(seed), {}
    for linear in adaptable_linears(config.graph):
        for part in linear.parts:
            for side, shape in (("A", (rank, part.shape[1])), ("B", (part.shape[0], rank))):
                name = f"base_model.model.model.{part.name}.lora_{side}.weight"
                tensors[name] = 0.01 * random.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return folder


async def measure(url: str, choices: Sequence[Sequence[str]], rounds: int) -> list[float]:
    """Return the median tokens/s of each list of models. They alternate, so that a drift of the machine hits all."""
    rates: list[list[float]] = [[] for _ in choices]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        warming = TakingTurns(http, [model for models in choices for model in models], seed=0)
        await asyncio.gather(*(warming.complete(warming.prompt(128), 8) for _ in range(32)))
        for turn in range(rounds * len(choices)):
            figures = await batch(TakingTurns(http, choices[turn % len(choices)], seed=turn + 1))
            rates[turn % len(choices)].append(figures["batch.output_tokens_per_s"])
    return [statistics.median(each) for each in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=["none", "int8", "int4"], default="none")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    config = plan_engine(EngineOptions(arguments.model, quantization=arguments.quantization))
    with TemporaryDirectory() as scratch:
        adapters = {
            f"adapter-{seed}": write_adapter(Path(scratch, str(seed)), config, arguments.rank, seed)
            for seed in range(arguments.adapters)
        }
        flags = {"name": "lora-benchmark", "grpc_port": 0, "http_port": 0, "dashboard_port": 0, "speculate": "off"}
        flags |= {"model": arguments.model, "served_model_name": "base", "quantization": arguments.quantization}
        with Cluster(lora=adapters, **flags) as cluster:
            base, adapted = asyncio.run(measure(cluster.http_url, [["base"], list(adapters)], arguments.rounds))
    print(f"{config.model}, {config.arithmetic}, 32 streams")
    print(f"base model: {base:,.0f} tokens/s")
    print(
        f"{len(adapters)} adapters of rank {arguments.rank}: {adapted:,.0f} tokens/s, "
        f"{100 * adapted / base:.0f}% of the base (target: at least {TARGET_PERCENT}%)"
    )


if __name__ == "__main__":
    main()
