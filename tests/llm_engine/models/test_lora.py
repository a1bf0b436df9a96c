"""Every decoder must give PEFT's output for each sequence of a batch that mixes adapters."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.adapters import import_adapter
from llm_engine.planning.plan import plan_engine
from tests.support.adapters import EVERY_LAYER, PATTERNS, QUERY_AND_VALUE, peft_adapter, peft_logprobs
from tests.support.checkpoints import EXPERT_FAMILIES, VOCAB_SIZE, tiny_checkpoint
from tests.support.dense_families import dense_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.recurrent_families import recurrent_checkpoint
from tests.support.rounding import TOLERANCE, RoundedModel
from tests.support.stepping import model_logprobs
from tests.support.variants import TUNED_VARIANTS

pytestmark = pytest.mark.slow  # PEFT and Transformers take seconds to import.
SETTINGS = (EVERY_LAYER, None, PATTERNS, QUERY_AND_VALUE, EVERY_LAYER)
SEQUENCES = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (33, 20, 9, 17, 2)]

OTHER_FAMILIES = {
    "fused matrices": lambda: dense_checkpoint("phi3"),
    "shared KV and layer inputs": lambda: dense_checkpoint("gemma4-e2b"),
    "a vision tower": lambda: tiny_checkpoint("gemma3"),
    "gated delta layers": lambda: recurrent_checkpoint("qwen3_5"),
}


class WithAdapters:
    """This gives each sequence of a model's batches the adapter of its row."""

    def __init__(self, model, adapter_ids):
        self.model, self.adapter_ids = model, adapter_ids

    def forward(self, batch):
        adapters = tuple(self.adapter_ids[row] for row in batch.table_rows)
        return self.model.forward(replace(batch, adapters=adapters if any(adapters) else ()))


def plan(model, **options):
    return plan_engine(EngineOptions(str(model), device="cpu", num_blocks=64, max_model_len=128, **options), workers=2)


def adapters_of(base, settings=SETTINGS):
    return [each and peft_adapter(base, **each) for each in settings]


def logprobs(config, folders, sequences=SEQUENCES, chunk=15, threads=1):
    ids = [import_adapter(config, "a", str(each), print).id if each else "" for each in folders]
    with closing(load_model(config, CoreShare(threads))) as model:
        return model_logprobs(WithAdapters(model, ids), config, sequences, chunk)


def errors(ours, base, folders):
    return [np.abs(own - peft_logprobs(base, f, s)).max() for own, f, s in zip(ours, folders, SEQUENCES, strict=False)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("model", [{}, TUNED_VARIANTS["odd-sizes-tied-bfloat16"]], ids=["llama", "odd-sizes"])
def test_a_mixed_batch_equals_peft(model, backend):
    base = tiny_checkpoint(**model)
    folders = adapters_of(base)
    ours = logprobs(plan(base, dtype="float32", attention_backend=backend), folders)
    assert max(errors(ours, base, folders)) < 1e-3
    assert [error > 0.5 for error in errors(ours, base, [None] * 5)] == [bool(each) for each in folders]


@pytest.mark.full_tiles
def test_bits_depend_on_no_other_sequence_chunk_size_or_thread_count():
    base = tiny_checkpoint(dtype="bfloat16")
    config, folders = plan(base), adapters_of(base)
    together = logprobs(config, folders, threads=3)
    for own, folder, sequence in zip(together, folders, SEQUENCES, strict=True):
        assert np.array_equal(own, logprobs(config, [folder], [sequence], chunk=1)[0])
    assert max(errors(together, base, folders)) < 0.3


def test_a_gguf_base_takes_the_adapters_of_its_source(tmp_path):
    base = tiny_checkpoint()
    folders = adapters_of(base)
    assert max(errors(logprobs(plan(write_gguf(base, tmp_path / "model.gguf")), folders), base, folders)) < 1e-3


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_kinds_of_layer_equal_peft(family):
    base = OTHER_FAMILIES[family]()
    folders = adapters_of(base, [EVERY_LAYER, None])
    ours = logprobs(plan(base, attention_backend="reference"), folders, SEQUENCES[:2])
    assert max(errors(ours, base, folders)) < 1e-3


def test_a_quantised_base_takes_the_same_adapters():
    base = tiny_checkpoint()
    folders = adapters_of(base)
    config = plan(base, quantization="int8")
    tuned = logprobs(config, folders, threads=2)
    assert np.array_equal(tuned[2], logprobs(config, [folders[2]], [SEQUENCES[2]], chunk=1)[0])
    plain = plan(base, quantization="int8", attention_backend="reference")
    for engine, ours in ((config, tuned), (plain, logprobs(plain, folders))):
        for own, folder, sequence in zip(ours, folders, SEQUENCES, strict=True):
            assert RoundedModel(engine, adapter=folder).sequences_error(own, [sequence]) < TOLERANCE


def test_two_ranks_of_the_torch_decoder_equal_peft():
    base = tiny_checkpoint()
    config, folders = plan(base, decode_tp=2, attention_backend="reference"), adapters_of(base)
    ids = [import_adapter(config, "a", str(each), print).id if each else "" for each in folders]
    barrier, parts = threading.Barrier(2, timeout=60), [None, None]

    def run(rank):
        def all_reduce(values):
            parts[rank] = values
            barrier.wait()
            total = parts[0] + parts[1]
            barrier.wait()
            values[:] = total

        own = shard_config(config, rank, 2)
        with closing(load_model(own, CoreShare(1), all_reduce)) as model:
            return model_logprobs(WithAdapters(model, ids), own, SEQUENCES, 15)

    with ThreadPoolExecutor(2) as ranks:
        ours, _ = ranks.map(run, range(2))
    assert max(errors(ours, base, folders)) < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_adapters_of_the_experts_and_of_attention_equal_peft(backend):
    base = tiny_checkpoint("qwen2_moe")
    config, folders = plan(base, attention_backend=backend), adapters_of(base, (EVERY_LAYER, None, QUERY_AND_VALUE))
    ours = logprobs(config, folders, SEQUENCES[:3], threads=2)
    assert max(errors(ours, base, folders)) < 1e-3
    assert backend != "cpu" or np.array_equal(ours[0], logprobs(config, folders, SEQUENCES[:1], chunk=1)[0])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # One renames its experts, and one transposes them.
def test_stacked_experts_are_read_as_peft_applies_them(family):
    base = tiny_checkpoint(family, **EXPERT_FAMILIES[family])
    stacked = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    folders = adapters_of(base, [stacked | {"r": 3, "alpha_pattern": {"down_proj": 5}}])
    assert (
        max(errors(logprobs(plan(base, attention_backend="reference"), folders, SEQUENCES[:1]), base, folders)) < 1e-3
    )
