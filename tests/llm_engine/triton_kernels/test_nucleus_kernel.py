"""Top-p without a sort must keep the tokens that the host keeps."""

import numpy as np
import pytest
import torch

from tests.support.triton_kernels import compile_ahead_of_time, on_each_device, recorded_launches

# isort: split
from llm_engine.sampling import nucleus_kernel
from llm_engine.sampling.nucleus_kernel import keep_nucleus
from llm_engine.sampling.selection import nucleus


@on_each_device
def test_it_keeps_what_the_host_keeps(device, monkeypatch):
    monkeypatch.setattr(nucleus_kernel, "_BLOCK", 256)
    scores = np.random.default_rng(0).standard_normal((6, 700)).astype(np.float32)
    scores[1] = scores[1].round()  # The least weight that is kept has ties in every block.
    scores[2] = 0
    scores[3] *= 30  # Most of these weights are 0.
    scores[4, 5:] = -np.inf
    weights = np.exp(scores - scores.max(1, keepdims=True))
    top_p = [0.9, 0.8, 0.5, 0.999, 1 - 1e-12, 1e-9]
    limits = torch.tensor(top_p, dtype=torch.float64, device=device)[:, None]
    kept = keep_nucleus(torch.tensor(weights, device=device), limits).cpu().numpy()
    for own, row, limit in zip(kept, weights, top_p, strict=True):
        ids = nucleus(row, limit)
        assert np.flatnonzero(own).tolist() == ids.tolist()
        assert np.array_equal(own[ids], row[ids])


@pytest.mark.slow
def test_it_compiles_for_ampere_and_hopper():
    with recorded_launches(run=False) as launches:
        keep_nucleus(torch.empty(2, 3000, device="meta"), torch.empty(2, 1, dtype=torch.float64, device="meta"))
    assert compile_ahead_of_time(launches) == {"_search"}
