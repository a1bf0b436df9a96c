"""Measure the engine on one GPU, against what that GPU can do, on random weights of a real model's shape.

    python benchmarks/gpu.py [--model dense|mixture|hybrid] [--folder DIR] [--attention-backend NAME] [--tiny]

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kv_store.buffer import KVBuffer
from kv_store.connectors.file import FileConnector
from kv_store.keys import name_chunks
from kv_store.spec import StoreSpec
from llm_engine.backends.torch.linear import load_matrix
from llm_engine.checkpoint.quantization.quantize import recipe_format
from llm_engine.checkpoint.quantization.scale_search import quantize_rows
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.core.gpu_memory import measure_worker_bytes
from llm_engine.core.loader import load_model
from llm_engine.core.overlap import OverlappingScheduler, open_runner, open_scheduler
from llm_engine.core.sequence import Sequence, SequenceGroup
from llm_engine.core.step import SequenceOutput
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import active_weight_bytes
from llm_engine.spec.batch import STAGING_BUFFER_BYTES, ChunkSlots, StagedChunks
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.kv_transfer.copier import STAGED_BATCH_BYTES, STORE_THREADS, KVCopier, Traffic

MOST_ERROR = 1.5  # Our logprobs may be this many times as far from float32 as those of Transformers in bfloat16.


@dataclass(frozen=True)
class Workload:
    """A workload gives the model's shape and the size of each measurement."""

    model_type: str
    shape: dict[str, Any]
    batches: tuple[int, ...]  # of decode, the largest first
    context: int  # of each decoding sequence
    prompts: tuple[int, ...]  # The longest is also handed off.
    long_context: int  # of one more prompt, and of the decode steps after it
    repeats: int = 20
    probe_bytes: int = 1 << 30  # for the rates of the memory and the link
    probe_side: int = 8192  # of the matrices for the matrix rate


def llama_shape(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 65536}


LLAMA_8B = llama_shape(128256, 4096, 14336, 32, 32, 8)
OLMOE_7B = llama_shape(50304, 2048, 1024, 16, 16, 16) | {"num_experts": 64, "num_experts_per_tok": 8}
# Three of every four layers are gated delta layers.
QWEN3_5_2B = llama_shape(248320, 2048, 6144, 24, 8, 2) | {"head_dim": 256, "linear_num_value_heads": 16}
WORKLOADS = {
    "dense": Workload("llama", LLAMA_8B, (256, 64, 8, 1), 256, (2048, 8192), 32768),
    "mixture": Workload("olmoe", OLMOE_7B | {"eos_token_id": 2}, (256, 64, 8, 1), 256, (2048, 8192), 32768),
    "hybrid": Workload("qwen3_5_text", QWEN3_5_2B, (8, 1), 256, (2048,), 8192, repeats=5),
}
TINY = Workload("llama", llama_shape(512, 128, 256, 2, 4, 2), (4, 1), 24, (128,), 160, 2, 1 << 20, 64)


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
        config = AutoConfig.for_model(work.model_type, **work.shape)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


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
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, use_kernels=False, experts_implementation="eager"
    ).to(device)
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


def layer_weight_bytes(config: EngineConfig) -> int:
    """Return the size of the weights that one token reads, without the embedding and the output layer."""
    return active_weight_bytes(config) - (1 if config.graph.tied_embeddings else 2) * table_bytes(config)


def table_bytes(config: EngineConfig) -> int:
    return 2 * config.vocab_size * config.graph.hidden_size


def report_decode(worker: Worker, name: str, repeats: int, limits: Limits) -> None:
    """Time the running sequences. A batch of a mixture reads more experts than the one token's that are counted."""
    config, running = worker.config, worker.scheduler.running
    step_s = worker.steady_step_s(repeats)
    weight_bytes = layer_weight_bytes(config) + table_bytes(config)  # Of the embedding, a step reads only a few rows.
    kv_bytes = config.layout.token_bytes * sum(len(each.token_ids) for each in running)
    print(
        f"decode, batch {len(running)}, {name}: {1e3 * step_s:.2f} ms a step, {len(running) / step_s:,.0f} tokens/s, "
        f"{step_s * limits.read / weight_bytes:.2f} x the time to read the weights, "
        f"{step_s * limits.read / (weight_bytes + kv_bytes):.2f} x with the KV"
    )


def time_decode(worker: Worker, work: Workload, limits: Limits) -> None:
    config, scheduler = worker.config, worker.scheduler
    if config.num_blocks < work.batches[0] * config.layout.blocks_for(2 * work.context):
        sys.exit(f"the KV pool is too small for a batch of {work.batches[0]}; free the GPU's memory")
    top_p = Sampling(config.max_model_len, temperature=0.8, top_p=0.95)
    for name, sampling in (("greedy", Sampling(config.max_model_len)), ("top-p", top_p)):
        for _ in range(work.batches[0]):
            scheduler.add(worker.group(work.context, sampling).resume(0, 0, None))
        while len(worker.step()) < work.batches[0]:
            pass
        for batch in work.batches:
            for sequence in scheduler.running[:-batch]:
                scheduler.remove(sequence)
            report_decode(worker, name, work.repeats, limits)
        scheduler.remove(scheduler.running[0])


def report_prefill(config: EngineConfig, tokens: int, seconds: float, limits: Limits) -> None:
    channels = config.graph.query_heads * config.layout.page.head_dim * len(config.layout.kv)
    rate = (layer_weight_bytes(config) * tokens + 2 * channels * tokens**2) / seconds  # Attention is causal.
    print(
        f"prefill, {tokens:,} tokens: {1e3 * seconds:.1f} ms, {tokens / seconds:,.0f} tokens/s, "
        f"{rate / 1e12:.0f} TFLOP/s, {rate / limits.matrix:.0%} of the matrix rate"
    )


def time_prefill(worker: Worker, work: Workload, limits: Limits) -> None:
    for tokens in work.prompts:
        seconds = median_s(lambda n=tokens: worker.finish(worker.group(n, Sampling(1)).prefill(keep=False)), 3)
        report_prefill(worker.config, tokens, seconds, limits)


def time_long_context(worker: Worker, work: Workload, limits: Limits) -> None:
    """Time one long prompt, once, and the decode steps after it."""
    sequence = worker.group(work.long_context, Sampling(2 * work.repeats + 8)).resume(0, 0, None)
    worker.scheduler.add(sequence)
    start = time.perf_counter()
    while not any(outcome.tokens for outcome in worker.step()):
        pass
    report_prefill(worker.config, work.long_context, time.perf_counter() - start, limits)
    report_decode(worker, f"after {work.long_context:,} tokens", work.repeats, limits)
    worker.scheduler.remove(sequence)


def time_quantised_products(work: Workload) -> None:
    """Time a layer's four products in a CUDA graph, on random weights as floats and as `--quantization` packs them."""
    from triton.testing import do_bench_cudagraph

    from llm_engine.backends.cuda.linear import FusedLinear

    shape, random = work.shape, np.random.default_rng(0)
    hidden, mlp = shape["hidden_size"], shape["intermediate_size"]
    qkv = hidden + 2 * hidden * shape["num_key_value_heads"] // shape["num_attention_heads"]
    sizes = (qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)

    def linear(outputs: int, inputs: int, bits: int) -> FusedLinear:
        rows = random.standard_normal((128, inputs), np.float32)  # These repeat, since quantising is slow.
        if bits < 16:
            rows = quantize_rows(rows, np.ones(inputs, np.float32), recipe_format(bits))
        part = load_matrix(rows if bits < 16 else torch.from_numpy(rows), torch.device("cuda"), torch.bfloat16)
        return FusedLinear.of([part] * (outputs // 128), [None] * (outputs // 128), torch.bfloat16)

    for name, bits in (("bfloat16", 16), ("int8", 8), ("int4", 4)):
        linears, times = [linear(*size, bits) for size in sizes], []
        for tokens in (1, 16, 64, 256, 2048):
            xs = [torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16) for _, inputs in sizes]
            ms = do_bench_cudagraph(lambda own=linears, xs=xs: list(map(FusedLinear.multiply, own, xs)))
            times.append(f"{1e3 * ms:,.0f} us for {tokens:,}")
        print(f"a layer's products, {name}: {', '.join(times)} tokens")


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

    def in_batches(size_bytes: int) -> list[list]:
        count = max(1, size_bytes // chunks[0].payload_bytes)
        return [chunks[first : first + count] for first in range(0, len(chunks), count)]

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

        def copy(traffic: Traffic, slots: dict) -> None:
            for batch in in_batches(STAGED_BATCH_BYTES):  # as a worker does for one sequence
                failures.extend(copier.copy_chunks(0, traffic, {chunk: slots[chunk] for chunk in batch}))

        report("pool to a folder store", lambda: copy("publish", source), limits.to_host)
        report("folder store to pool", lambda: copy("load", target), limits.to_device)
    whole = not any(failures) and all(
        payload(source[chunk], chunk.payload_bytes) == payload(target[chunk], chunk.payload_bytes) for chunk in chunks
    )
    print(f"hand-off, bytes: {'right' if whole else 'WRONG'}")

    def stage_all(move: Callable[[StagedChunks], object]) -> None:
        def stage(batch: list) -> None:
            with closing(kv.stage([ChunkSlots(0, target[chunk], heads) for chunk in batch])) as staged:
                move(staged)

        list(threads.map(stage, in_batches(STAGING_BUFFER_BYTES)))

    if kv.staging_buffers:
        with ThreadPoolExecutor(STORE_THREADS) as threads:
            report("pool to host memory", lambda: stage_all(lambda staged: staged.gather()), limits.to_host)
            scatter = partial(stage_all, lambda staged: staged.scatter(range(len(staged.payloads))))
            report("host memory to pool", scatter, limits.to_device)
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
        str(folder), device=device, attention_backend=backend, max_model_len=work.long_context + 64, prefix_cache=False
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
        time_long_context(worker, work, limits)
        whole = bool(config.layout.state) or time_hand_off(worker, work, limits)  # It moves only KV.
    del worker
    release_memory()
    if work is WORKLOADS["dense"]:
        time_quantised_products(work)
    return check_answers(folder, device, token_ids, ours, 2 * work.context) and whole


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=WORKLOADS, default="dense", help="An 8B Llama, OLMoE-1B-7B or a 2B Qwen3.5.")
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
        return 0 if run(TINY if given.tiny else WORKLOADS[given.model], folder, device, given.attention_backend) else 1


if __name__ == "__main__":
    sys.exit(main())
