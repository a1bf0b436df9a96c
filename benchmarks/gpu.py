"""Measure the engine on one GPU, against what that GPU can do, on random weights of an 8B Llama's shape.

    python benchmarks/gpu.py [--folder DIR] [--attention-backend NAME] [--tiny]

It needs 48 GB of GPU memory and 16 GB of disk, but no Ray and no download. It checks the engine's logprobs against
Transformers, and exits with status 1 if they differ by more than rounding or if a hand-off changes a byte.
"""

import argparse
import gc
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kv_store.buffer import KVBuffer
from kv_store.connectors.file import FileConnector
from kv_store.keys import name_chunks
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.core.gpu_memory import measure_worker_bytes
from llm_engine.core.loader import load_model
from llm_engine.core.overlap import OverlappingScheduler, open_runner, open_scheduler
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.core.step import SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.batch import STAGING_BYTES, ChunkSlots
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.kv_transfer.copier import KVCopier

MOST_ERROR = 1.5  # Our logprobs may be this many times as far from float32 as those of Transformers in bfloat16.


@dataclass(frozen=True)
class Workload:
    """A workload gives the model's shape and the size of each measurement."""

    shape: dict[str, int]
    batches: tuple[int, ...]  # of decode, the largest first
    context: int  # of each decoding sequence
    prompts: tuple[int, ...]  # The longest is also handed off.
    repeats: int
    probe_bytes: int  # for the rates of the memory and the link
    probe_side: int  # of the matrices for the matrix rate


def llama_shape(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 16384}


LLAMA_8B = Workload(llama_shape(128256, 4096, 14336, 32, 32, 8), (256, 64, 8, 1), 256, (2048, 8192), 20, 1 << 30, 8192)
TINY = Workload(llama_shape(512, 128, 256, 2, 4, 2), (4, 1), 24, (128,), 2, 1 << 20, 64)


def median_s(work: Callable[[], object], repeats: int) -> float:
    """Time `work` by the clock, after one run to warm up, until the GPU has finished it."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@dataclass(frozen=True)
class Limits:
    """These are the device's own rates, in bytes or operations a second, as torch reaches them."""

    read: float
    matrix: float
    to_host: float
    to_device: float

    @classmethod
    def measure(cls, work: Workload, device: str) -> "Limits":
        size, repeats = work.probe_bytes, work.repeats
        large = torch.ones(size, device=device)  # It has four bytes to an element.
        square = torch.randn(work.probe_side, work.probe_side, device=device, dtype=torch.bfloat16)
        there = torch.ones(size, dtype=torch.uint8, device=device)
        here = torch.ones(size, dtype=torch.uint8, pin_memory=device == "cuda")
        return cls(
            read=4 * large.nbytes / median_s(lambda: [large.sum() for _ in range(4)], repeats),
            matrix=8 * work.probe_side**3 / median_s(lambda: [square @ square.T for _ in range(4)], repeats),
            to_host=size / median_s(lambda: here.copy_(there, non_blocking=True), 3),
            to_device=size / median_s(lambda: there.copy_(here, non_blocking=True), 3),
        )


class Worker:
    """This class steps the scheduler and the runner as a worker does, so the times include their Python."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, self.model = config, load_model(config, CoreShare())
        self._runner = open_runner(config, self.model)
        self.scheduler = open_scheduler(config, self._runner)
        self._random = np.random.default_rng(0)

    def group(self, tokens: int, sampling: Sampling) -> SequenceGroup:
        """Make a request with a random prompt of its own."""
        return SequenceGroup(
            EngineRequest("", self._random.integers(self.config.vocab_size, size=tokens).tolist(), sampling)
        )

    def step(self) -> list[SequenceOutput]:
        step = self.scheduler.schedule()
        outcomes = self.scheduler.update(step, self._runner.execute(step.plan), lambda _: None)
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        return outcomes

    def steady_step_s(self, repeats: int) -> float:
        """Time decode steps from one's tokens to the next's. A wait for the GPU in between would undo their overlap."""
        ends = []
        for _ in range(repeats + 2):  # The first may have been launched with sequences that are gone.
            self.step()
            ends.append(time.perf_counter())
        return statistics.median(end - start for start, end in pairwise(ends[1:]))

    def finish(self, sequence: Sequence) -> list[SequenceOutput]:
        self.scheduler.add(sequence)
        outcomes: list[SequenceOutput] = []
        while not (outcomes and outcomes[-1].ended):
            outcomes += self.step()
        return outcomes


def write_checkpoint(work: Workload, folder: Path, device: str) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(LlamaConfig(**work.shape), dtype=torch.bfloat16).save_pretrained(folder)


def our_logprobs(worker: Worker, tokens: int) -> tuple[list[int], np.ndarray]:
    """Prefill a prompt and decode after it. Return all the tokens, and the logprob of each but the first."""
    group = worker.group(tokens, Sampling(tokens // 4, temperature=1.0, logprobs=0, prompt_logprobs=0))
    prefill = group.prefill(keep=True)
    [first] = worker.finish(prefill)[-1].tokens
    rest = [outcome.tokens[0] for outcome in worker.finish(group.resume(0, first.id, prefill.reservation))]
    scored = [*prefill.prompt_logprobs, first, *rest]
    return [group.token_ids[0], *(token.id for token in scored)], np.array([token.logprob for token in scored])


@torch.no_grad()
def check_answers(folder: Path, device: str, token_ids: list[int], ours: np.ndarray, prompt_tokens: int) -> bool:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).to(device)
    ids = torch.tensor(token_ids, device=device)

    def logprobs() -> np.ndarray:
        logits = model(ids[None, :-1], use_cache=False).logits[0].float()
        return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu().numpy()

    rounded = logprobs()
    for module in model.modules():
        if list(module.parameters(recurse=False)):  # Only one module is in float32 at a time, to save memory.
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(lambda module, *_: module.bfloat16() and None)
    exact, right = logprobs(), True
    allowed = np.abs(rounded - exact).mean()
    for name, part in (("prefill", slice(prompt_tokens)), ("decode", slice(prompt_tokens, None))):
        error = np.abs(ours - exact)[part].mean()
        right &= (close := bool(error <= MOST_ERROR * allowed))
        print(
            f"answers, {name}: logprobs are {error:.4f} from Transformers in float32, and its own bfloat16 is "
            f"{allowed:.4f}: {'right' if close else 'WRONG'}"
        )
    return right


def time_decode(worker: Worker, work: Workload, limits: Limits) -> None:
    config, scheduler = worker.config, worker.scheduler
    if config.num_blocks < work.batches[0] * config.layout.blocks_for(2 * work.context):
        sys.exit(f"the KV pool is too small for a batch of {work.batches[0]}; free the GPU's memory")
    # Of the embedding, a step reads only a row for each token.
    weight_bytes = config.weight_bytes - 2 * config.vocab_size * work.shape["hidden_size"]
    top_p = Sampling(config.max_model_len, temperature=0.8, top_p=0.95)
    for name, sampling in (("greedy", Sampling(config.max_model_len)), ("top-p", top_p)):
        for _ in range(work.batches[0]):
            scheduler.add(worker.group(work.context, sampling).resume(0, 0, None))
        while len(worker.step()) < work.batches[0]:
            pass
        for batch in work.batches:
            for sequence in scheduler.running[:-batch]:
                scheduler.remove(sequence)
            step_s = worker.steady_step_s(work.repeats)
            kv_bytes = config.layout.token_bytes * sum(len(each.token_ids) for each in scheduler.running)
            print(
                f"decode, batch {batch}, {name}: {1e3 * step_s:.2f} ms a step, {batch / step_s:,.0f} tokens/s, "
                f"{step_s * limits.read / weight_bytes:.2f} x the time to read the weights, "
                f"{step_s * limits.read / (weight_bytes + kv_bytes):.2f} x with the KV"
            )
        scheduler.remove(scheduler.running[0])


def time_prefill(worker: Worker, work: Workload, limits: Limits) -> None:
    hidden, layers = work.shape["hidden_size"], work.shape["num_hidden_layers"]
    layer_weights = worker.config.weight_bytes // 2 - 2 * worker.config.vocab_size * hidden
    for tokens in work.prompts:
        seconds = median_s(lambda n=tokens: worker.finish(worker.group(n, Sampling(1)).prefill(keep=False)), 3)
        rate = (2 * layer_weights * tokens + 2 * layers * hidden * tokens**2) / seconds  # Attention is causal.
        print(
            f"prefill, {tokens:,} tokens: {1e3 * seconds:.1f} ms, {tokens / seconds:,.0f} tokens/s, "
            f"{rate / 1e12:.0f} TFLOP/s, {rate / limits.matrix:.0%} of the matrix rate"
        )


def time_hand_off(worker: Worker, work: Workload, limits: Limits) -> bool:
    """Move a prompt's KV out of its blocks and into others, and tell whether every byte arrived."""
    layout, kv, tokens = worker.config.layout, worker.model.kv, work.prompts[-1]
    prefill = worker.group(tokens, Sampling(1)).prefill(keep=True)
    worker.finish(prefill)
    reserved = worker.scheduler.reserve(TokenChain([0] * tokens), tokens, imminent=True)
    chunks = [name_chunks("", layout, prefill.chain, roi)[0] for roi in layout.needed_rois(tokens)]
    size, heads = sum(chunk.payload_bytes for chunk in chunks), range(layout.kv_heads)

    def slots_of(blocks: list[int]) -> dict:
        slots = (np.array(blocks)[:, None] * layout.block_size + np.arange(layout.block_size)).ravel()
        return {chunk: slots[chunk.roi.start : chunk.roi.end].astype(np.int32) for chunk in chunks}

    def report(name: str, move: Callable[[], object], link: float, repeats: int = 3) -> None:
        rate = size / median_s(move, repeats)
        print(f"hand-off, {name}: {1e3 * size / rate:.1f} ms, {rate / 1e9:.1f} GB/s, {rate / link:.0%} of the link")

    def payload(slots: np.ndarray, size_bytes: int) -> bytearray:
        kv.read(0, slots, heads, memoryview(data := bytearray(size_bytes)))
        return data

    source, target = slots_of(prefill.reservation.tables.blocks[0]), slots_of(reserved.tables.blocks[0])
    print(f"hand-off of {tokens:,} tokens, {size / 2**20:,.1f} MiB")
    memory = Path("/dev/shm")
    has_room = memory.is_dir() and shutil.disk_usage(memory).free > 2 * size
    with TemporaryDirectory(dir=memory if has_room else None) as folder:
        connector = FileConnector(StoreSpec(Path(folder).as_uri(), 2 * size, timeout_s=60))
        copier, failures = KVCopier([KVBuffer(connector, 3600)], kv), []
        report(
            "pool to a folder store", lambda: failures.extend(copier.copy_chunks(0, "publish", source)), limits.to_host
        )
        report("folder store to pool", lambda: failures.extend(copier.copy_chunks(0, "load", target)), limits.to_device)
    whole = not any(failures) and all(
        payload(source[chunk], chunk.payload_bytes) == payload(target[chunk], chunk.payload_bytes) for chunk in chunks
    )
    print(f"hand-off, bytes: {'right' if whole else 'WRONG'}")

    count, places = STAGING_BYTES // chunks[0].payload_bytes, [ChunkSlots(0, target[c], heads) for c in chunks]
    batches = [places[first : first + count] for first in range(0, len(places), count)]
    if kv.stage(batches[0]):
        report("pool to host memory", lambda: [kv.stage(each).gather() for each in batches], limits.to_host)
        report("host memory to pool", lambda: [kv.stage(b).scatter(range(len(b))) for b in batches], limits.to_device)
    return whole


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run(work: Workload, folder: Path, device: str, backend: str | None) -> bool:
    """Print every measurement, and tell whether the answers and the hand-off were right."""
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, Transformers {version('transformers')}")
    limits = Limits.measure(work, device)
    print(
        f"limits: memory reads {limits.read / 1e9:,.0f} GB/s, bfloat16 matrices {limits.matrix / 1e12:.0f} TFLOP/s, "
        f"link {limits.to_host / 1e9:.1f} GB/s to the host and {limits.to_device / 1e9:.1f} GB/s from it"
    )
    if not (folder / "config.json").exists():
        write_checkpoint(work, folder, device)
    release_memory()
    backend = backend or ("reference" if device == "cpu" else None)
    options = EngineOptions(
        str(folder), device=device, attention_backend=backend, max_model_len=work.prompts[-1] + 1, prefix_cache=False
    )
    start, worker = time.perf_counter(), Worker(config := plan_engine(options, measure=measure_worker_bytes))
    print(
        f"engine: {config.arithmetic}, {config.num_blocks:,} KV blocks, loaded in {time.perf_counter() - start:.0f} s, "
        f"{'with' if isinstance(worker.scheduler, OverlappingScheduler) else 'without'} overlapped steps"
    )
    with closing(worker.model):
        token_ids, ours = our_logprobs(worker, 2 * work.context)
        time_decode(worker, work, limits)
        time_prefill(worker, work, limits)
        whole = time_hand_off(worker, work, limits)
    del worker
    release_memory()
    return check_answers(folder, device, token_ids, ours, 2 * work.context) and whole


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="Keep the random checkpoint here, for the next run to use.")
    parser.add_argument("--attention-backend", help="Use this backend, and not the one that the engine would choose.")
    parser.add_argument(
        "--tiny", action="store_true", help="Check the benchmark itself on a tiny model; a CPU will do."
    )
    given = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not given.tiny:
        parser.error("torch finds no GPU; only --tiny runs on a CPU")
    with TemporaryDirectory() as scratch:
        folder = (given.folder or Path(scratch)).resolve()
        return 0 if run(TINY if given.tiny else LLAMA_8B, folder, device, given.attention_backend) else 1


if __name__ == "__main__":
    sys.exit(main())
