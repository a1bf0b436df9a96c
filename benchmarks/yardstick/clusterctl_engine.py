"""Print the sizes of the model that these flags of `up` would serve and, given a reference, its divergence.

The sizes need only the plan. For the divergence the model runs in this process, on the kernels of a worker of one
rank. No cluster is started.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import typer

from benchmarks.yardstick import Figures
from benchmarks.yardstick.divergence import PASSAGE_TOKENS, divergence
from clusterctl.commands.up import up
from clusterctl.launch.config import make_launch_spec
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.core.loader import load_model, prepare_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import active_weight_bytes
from llm_engine.spec.batch import Batch
from llm_engine.spec.formats import DTYPE_BYTES


def engine_options(up_flags: list[str]) -> EngineOptions:
    """Read the flags as `up` does, and keep those that shape the engine."""
    app = typer.Typer(add_completion=False)
    app.command()(up)
    parsed = typer.main.get_command(app).make_context("up", up_flags).params
    del parsed["detach"], parsed["follow_logs"]  # They concern the command, and not the cluster.
    flags = {name: value for name, value in parsed.items() if value not in (None, (), [])}
    spec = make_launch_spec(flags, flags.pop("config", None))
    options = msgspec.convert(spec.options, EngineOptions, from_attributes=True)
    return replace(options, prefill_tp=1, decode_tp=1, max_model_len=PASSAGE_TOKENS, num_blocks=None)


def logits_of(forward: Callable[[Batch], np.ndarray], config: EngineConfig, ids: list[int]) -> np.ndarray:
    """Return the logits after each token of one passage, which is computed in steps of the token budget."""
    groups, blocks = len(config.layout.groups), config.layout.blocks_for(len(ids))
    tables, steps = np.arange(1, groups * blocks + 1, dtype=np.int32).reshape(1, groups, blocks), []
    for start in range(0, len(ids), config.token_budget):
        tokens = np.array(ids[start : start + config.token_budget], np.int32)
        rows, bounds = np.arange(len(tokens), dtype=np.int32), np.array([0, len(tokens)], np.int32)
        steps.append(forward(Batch(tokens, rows + start, bounds, bounds[:1], tables, rows)).copy())
    return np.concatenate(steps)


def unread_embedding_bytes(config: EngineConfig) -> int:
    """Return the size of an embedding table that is not the output head too, since a token reads only a row of it."""
    if config.decoder is None or config.decoder.tied_embeddings:
        return 0
    table = config.decoder.embedding
    stored = config.weight_formats.get(table.name)
    row_bytes = stored.row_bytes(table.inputs) if stored else table.inputs * DTYPE_BYTES[config.weight_dtype]
    return config.decoder.vocab_size * row_bytes


def sizes(config: EngineConfig) -> Figures:
    return {
        "memory.weights_mb": config.weight_bytes / 1e6,
        "memory.active_weights_mb": (active_weight_bytes(config) - unread_embedding_bytes(config)) / 1e6,
        "memory.token_kv_bytes": config.layout.token_bytes,
    }


def main() -> None:
    usage = "%(prog)s [--reference FILE] [FLAGS OF UP]"
    parser = argparse.ArgumentParser(description=__doc__, usage=usage, allow_abbrev=False)
    parser.add_argument("--reference", type=Path, help="Measure the divergence from the logprobs in this file.")
    args, up_flags = parser.parse_known_args()
    config = plan_engine(engine_options(up_flags))
    print(json.dumps(sizes(config)), flush=True)
    if args.reference is None:
        return
    prepare_model(config, partial(print, file=sys.stderr))
    model: Any = load_model(config, CoreShare())  # every model has `forward`, which the `Model` protocol leaves out
    with closing(model):
        print(json.dumps(divergence(args.reference, partial(logits_of, model.forward, config))))


if __name__ == "__main__":
    main()
