"""Writing new weights gives the very arrays that packing a checkpoint gives."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from llm_engine.backends.cpu import host, repacking
from llm_engine.backends.cpu.packing import pack_linear, packed_weights
from llm_engine.backends.cpu.repacking import WeightWriter
from llm_engine.backends.cpu.threads import ThreadTeam
from llm_engine.checkpoint.tensors import decoder_name
from llm_engine.layers.parts import Linear
from llm_engine.parallel.cores import CoreShare
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import plan
from tests.support.variants import TUNED_VARIANTS

DTYPES = ("bfloat16", "float16", "float32")
INSTRUCTIONS = [each for each in host.VARIANTS if host.host_features() >= set(each.features) and not each.dot]


class InMemory:
    def __init__(self, tensors):
        self.tensors = tensors

    def matrix(self, part):
        return self.tensors[part.name].contiguous()

    def bias(self, part):
        return self.tensors[f"{part.name}.bias"].float() if f"{part.name}.bias" in self.tensors else None


@pytest.mark.parametrize("held", DTYPES)
@pytest.mark.parametrize("isa", INSTRUCTIONS, ids=lambda isa: isa.name)
def test_any_subsets_of_any_dtypes_are_packed_as_a_checkpoints_are(isa, held, monkeypatch):
    monkeypatch.setattr(repacking, "_STAGED_BYTES", 10_000)
    folder = tiny_checkpoint(**TUNED_VARIANTS["odd-sizes-tied-bfloat16"], attention_bias=True, mlp_bias=True)
    config = replace(plan(folder, dtype=held), weight_dtype=held)
    tensors = {decoder_name(name, "model."): each for name, each in load_file(folder / "model.safetensors").items()}
    weights, random = packed_weights(isa, config), np.random.default_rng(0)

    def like(tensor):
        # Subnormal numbers of each type are among them.
        values = torch.from_numpy(random.normal(size=tensor.shape) * random.choice([1, 1e-6, 1e-39], tensor.shape))
        values = values.float().to(getattr(torch, random.choice(["float32", held, "float64"])))
        return values.t().contiguous().t() if random.random() < 0.2 else values

    with closing(ThreadTeam(isa, CoreShare(2))) as team:
        writer = WeightWriter(isa, config, weights, team)
        for share in (0.3, 0.6, 1):
            changed = {name: like(tensor) for name, tensor in tensors.items() if random.random() < share}
            writer.write(changed)
            tensors |= changed
            for linear in (each for each in config.graph.weights() if isinstance(each, Linear)):
                for name, expected in pack_linear(isa, linear, InMemory(tensors), held):
                    assert weights[name].tobytes() == expected.tobytes(), name
