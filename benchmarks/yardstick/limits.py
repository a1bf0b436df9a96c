"""Print what this machine allows on the workloads, for the model in a folder with 16-bit weights.

The limits follow from the memory's read rate, and from the time of the model's matrix products by the best of three
routes: a packed kernel, torch in float32 and torch in bf16. The arguments are the folder and, if it is known, the read
rate in GB/s.
"""

import json
import math
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import linear

from benchmarks.yardstick import COLD_PROMPT_TOKENS, Figures
from benchmarks.yardstick.model import Model
from benchmarks.yardstick.packed_linear import PANEL, pack, packed_linear


def fastest_ms(work: Callable[[], object], to_beat_ms: float = math.inf) -> float:
    """Return the best of six timings. Give up on work that takes three times `to_beat_ms`, since it cannot win."""
    best = math.inf
    for _ in range(6):
        start = time.perf_counter()
        work()
        best = min(best, (time.perf_counter() - start) * 1e3)
        if best > 3 * to_beat_ms:
            break
    return best


def products_ms(rows: int, weights: list[torch.Tensor], panels: list[np.ndarray], wide: list[torch.Tensor]) -> float:
    """Time one pass of `rows` tokens through the weights, which come in bf16, packed and in float32."""
    x = {depth: torch.randn(rows, depth) for depth in {w.shape[1] for w in weights}}
    x16 = {depth: value.bfloat16() for depth, value in x.items()}
    out = {len(p): np.empty((rows, len(p) * PANEL), np.float32) for p in panels}
    calls = [(x[p.shape[1]].numpy(), p, out[len(p)]) for p in panels]
    best = fastest_ms(lambda: [packed_linear(*call) for call in calls])
    got, want = torch.from_numpy(calls[-1][2])[:, : len(wide[-1])], linear(x[wide[-1].shape[1]], wide[-1])
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    best = min(best, fastest_ms(lambda: [linear(x[w.shape[1]], w) for w in wide], best))
    return min(best, fastest_ms(lambda: [linear(x16[w.shape[1]], w) for w in weights], best))


def limits(model: Model, read_gb_per_s: float | None) -> Figures:
    shapes = [*model.layer_shapes, (model.vocab_size, model.hidden_size)]
    weights = [(torch.randn(shape) * 0.02).bfloat16() for shape in shapes]
    panels, wide = [pack(w) for w in weights], [w.float() for w in weights]
    one_row_ms, batch_ms = (products_ms(rows, weights, panels, wide) for rows in (1, 32))

    layer_weights = sum(w.numel() for w in weights[:-1])  # A prefill leaves out the output head.
    flops_per_ms = 2 * 256 * layer_weights / products_ms(256, weights[:-1], panels[:-1], wide[:-1])

    def prefill_ms(tokens: int) -> float:
        return model.prefill_operations(tokens) / flops_per_ms

    figures = {"single.token_ms": one_row_ms, "prefix.cold_first_token_ms": prefill_ms(COLD_PROMPT_TOKENS)}
    if read_gb_per_s:
        weights_read_ms = 2 * sum(w.numel() for w in weights) / (read_gb_per_s * 1e6)
        figures["single.token_ms"] = min(one_row_ms, weights_read_ms)
    if model.experts:  # Several tokens read more experts than these weights hold.
        return figures
    figures["prefix.warm_first_token_ms"] = prefill_ms(COLD_PROMPT_TOKENS) - prefill_ms(1536) + one_row_ms
    if read_gb_per_s:
        kv_read_ms = 32 * 192 * 2 * model.kv_values_per_token / (read_gb_per_s * 1e6)  # The mean context is 192.
        figures["batch.output_tokens_per_s"] = 64 * 128e3 / (64 * prefill_ms(128) + 256 * (batch_ms + kv_read_ms))
    return figures


if __name__ == "__main__":
    print(json.dumps(limits(Model.fetch(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else None)))
