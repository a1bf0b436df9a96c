"""Compare a mixture with 1/8 of its experts active against a dense model of its active size, on the tuned CPU path.

    python benchmarks/moe.py [--layers 4] [--quantization int8] [--threads N] [--folder KEEP]

The layers have the shape of OLMoE-1B-7B's, and random bfloat16 weights, which spread the tokens evenly over the
experts. The steps are those of the yardstick's `single` and of its cold first token, without a server around them,
whose constant cost would bring the ratios closer to 1. The two models take turns. Each layer takes 1.9 GB of disk.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import numpy as np
from step import make_batch

from llm_engine.backends.cpu.decoder import CompiledDecoder
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.core.loader import quantize_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine

HIDDEN, HEADS, EXPERTS, TOP_K, EXPERT_SIZE = 2048, 16, 64, 8, 1024
VOCABULARY_PER_LAYER = 50304 // 16  # The output layer keeps the share of a step that it has in the whole model.
SINGLE_PROMPT_TOKENS, SINGLE_OUTPUT_TOKENS, COLD_PROMPT_TOKENS = 128, 64, 1560
TARGETS = {"single, ms per token": 1.3, "cold first token, ms": 1.4}


def tensor_shapes(layers: int, mixture: bool) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield the shapes of the tensors in each file of the checkpoint."""
    vocabulary = (layers * VOCABULARY_PER_LAYER, HIDDEN)
    yield {"model.embed_tokens": vocabulary, "model.norm": (HIDDEN,), "lm_head": vocabulary}
    mlps = {f"mlp.experts.{n}": EXPERT_SIZE for n in range(EXPERTS)} if mixture else {"mlp": TOP_K * EXPERT_SIZE}
    shapes: dict[str, tuple[int, ...]] = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes |= {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
    shapes |= {"mlp.gate": (EXPERTS, HIDDEN)} if mixture else {}
    for mlp, size in mlps.items():
        shapes |= {f"{mlp}.{name}_proj": (size, HIDDEN) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = (HIDDEN, size)
    for layer in range(layers):
        yield {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def write_model(folder: Path, layers: int, mixture: bool) -> None:
    """Write a Mixtral or a Mistral, which differ in nothing but their MLPs."""
    import torch
    from safetensors.torch import save_file

    random, files = np.random.default_rng(0), {}
    noise = torch.randn(2 * max(layers * VOCABULARY_PER_LAYER, TOP_K * EXPERT_SIZE) * HIDDEN, dtype=torch.bfloat16)

    def tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        # The embedding dominates the residual stream, so tokens stay unlike each other and choose different experts.
        scale = 4.0 if name.endswith("embed_tokens") else shape[1] ** -0.5
        return noise[random.integers(len(noise) // 2) :][: shape[0] * shape[1]].view(shape) * scale

    folder.mkdir(parents=True, exist_ok=True)
    for number, shapes in enumerate(tensor_shapes(layers, mixture)):
        tensors = {f"{name}.weight": tensor(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    config = {
        "model_type": "mixtral" if mixture else "mistral",
        "vocab_size": layers * VOCABULARY_PER_LAYER,
        "hidden_size": HIDDEN,
        "intermediate_size": EXPERT_SIZE if mixture else TOP_K * EXPERT_SIZE,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "max_position_embeddings": 4096,
        "sliding_window": None,
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


def measure(config: EngineConfig, model: CompiledDecoder) -> tuple[float, float]:
    """Return the milliseconds of one token of a single stream, and those of a cold first token."""

    def run_ms(cuts: list[int], first_with_logits: int) -> float:
        batches = [make_batch(config, 1, start, end, end >= first_with_logits) for start, end in pairwise(cuts)]
        began = time.perf_counter()
        for batch in batches:
            model.forward(batch)
        return 1e3 * (time.perf_counter() - began)

    cold_ms = run_ms([*range(0, COLD_PROMPT_TOKENS, config.token_budget), COLD_PROMPT_TOKENS], COLD_PROMPT_TOKENS)
    decode = list(range(SINGLE_PROMPT_TOKENS, SINGLE_PROMPT_TOKENS + SINGLE_OUTPUT_TOKENS))
    return run_ms(decode, 0) / (SINGLE_OUTPUT_TOKENS - 1), cold_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--token-budget", type=int)
    parser.add_argument("--instruction-set")
    parser.add_argument("--quantization", choices=["none", "int8", "int4"], default="none")
    parser.add_argument("--folder", type=Path, help="Keep the models and their packed weights here, for another run.")
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("quantization", "token_budget", "instruction_set")}
    with ExitStack() as stack:
        root = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moe-")))
        os.environ["CLUSTERCTL_CACHE"] = str(root / "cache")
        models = []
        for kind in ("dense", "mixture"):
            if not ((folder := root / f"{kind}-{arguments.layers}") / "config.json").exists():
                write_model(folder, arguments.layers, kind == "mixture")
            config = plan_engine(EngineOptions(str(folder), device="cpu", num_blocks=400, **options))
            quantize_model(config, lambda message: None)
            models.append((config, stack.enter_context(closing(CompiledDecoder(config, CoreShare(arguments.threads))))))
            print(
                f"{kind}: {config.weight_bytes / 1e6:,.0f} MB, {config.arithmetic}, {config.token_budget} tokens a step"
            )
        rounds = np.array([[measure(*each) for each in models] for _ in range(1 + arguments.rounds)])[1:]
    print(f"{'':24}{'dense':>9}{'mixture':>9}{'ratio':>7}{'target':>8}")
    for (name, target), (dense, mixture) in zip(TARGETS.items(), rounds.T, strict=True):
        ratio = statistics.median(mixture / dense)
        figures = f"{statistics.median(dense):9.1f}{statistics.median(mixture):9.1f}{ratio:7.2f}{target:8.2f}"
        print(f"{name:24}{figures}  {'met' if ratio <= target else 'MISSED'}")


if __name__ == "__main__":
    main()
