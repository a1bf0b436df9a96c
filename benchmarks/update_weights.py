"""Compare the time of `LLM.update_weights` with the time to copy the same tensors.

    python -m benchmarks.update_weights [--model ID] [--runs 15]

A copy is torch's `copy_` of each tensor into one of the engine's dtype that exists already, on the same cores. For a
folder, it opens the safetensors files and copies from those. Updates and copies take turns, and medians are shown.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from clusterctl import LLM
from llm_engine.checkpoint.source.find import fetch_checkpoint
from llm_engine.config import DEFAULT_MODEL

TARGET_RATIO = 3
_PAUSE_S = 0.05  # Idle threads spin for a while, on cores that the next measurement needs.


def read_files(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def copy(source: Mapping[str, torch.Tensor] | Path, targets: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in (read_files(source) if isinstance(source, Path) else source).items():
        targets[name].copy_(tensor)


def time_ms(work: Callable[[], None]) -> float:
    time.sleep(_PAUSE_S)
    start_s = time.perf_counter()
    work()
    return (time.perf_counter() - start_s) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    folder = fetch_checkpoint(options.model, None, print)
    targets = {name: tensor.to(torch.bfloat16, copy=True) for name, tensor in read_files(folder).items()}
    sources: dict[str, Mapping[str, torch.Tensor] | Path] = {
        "bfloat16 tensors": {name: tensor.clone() for name, tensor in targets.items()},
        "float32 tensors": {name: tensor.float() for name, tensor in targets.items()},
        "a folder": folder,
    }
    with LLM(folder, device="cpu", dtype="bfloat16", max_model_len=1024) as llm:
        for label, source in sources.items():
            works = partial(llm.update_weights, source), partial(copy, source, targets)
            first_ms = time_ms(works[0])
            times_ms = [[time_ms(work) for work in works] for _ in range(options.runs)]
            update_ms, copy_ms = map(statistics.median, zip(*times_ms, strict=True))
            print(
                f"{label}: {update_ms:.1f} ms to update ({first_ms:.0f} ms the first time), {copy_ms:.1f} ms to copy: "
                f"{update_ms / copy_ms:.2f} x (target: at most {TARGET_RATIO} x)"
            )


if __name__ == "__main__":
    main()
