"""The torch decoder and the fallback, stepped by hand, against Transformers' eager attention."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from tests.support import reference
from tests.support.checkpoints import FAMILIES, TUNED_FAMILIES, VOCAB_SIZE, WINDOW, tiny_checkpoint
from tests.support.flash_double import install_flash_double
from tests.support.stepping import Tables, model_logprobs
from tests.support.variants import FALLBACK_VARIANTS, TUNED_VARIANTS

pytestmark = pytest.mark.slow
SEQUENCES = [
    np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist()
    for length in (WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW, 90)
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def plan(folder, **options):
    options = {"device": "cpu", "attention_backend": "reference", "num_blocks": 200} | options
    return plan_engine(EngineOptions(str(folder), **options))


def errors(config, chunk=13):
    with closing(load_model(config, CoreShare(1))) as model:
        ours = model_logprobs(model, config, SEQUENCES, chunk)
    theirs = [reference.logprobs(config.folder, sequence) for sequence in SEQUENCES]
    return np.abs(np.concatenate(ours) - np.concatenate(theirs))


def transformers_error(folder, dtype):
    pairs = [(reference.logprobs(folder, each, dtype), reference.logprobs(folder, each)) for each in SEQUENCES]
    return np.abs(np.concatenate([rounded - exact for rounded, exact in pairs])).mean()


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family):
    config = plan(tiny_checkpoint(family))
    assert (config.decoder is not None) == (family in TUNED_FAMILIES)
    assert errors(config).max() < 1e-4


@pytest.mark.parametrize("variant", TUNED_VARIANTS)
def test_our_decoder_follows_the_config(variant):
    config = plan(tiny_checkpoint(**TUNED_VARIANTS[variant]), dtype="float32")
    assert config.decoder is not None
    assert errors(config).max() < 1e-4


@pytest.mark.parametrize("variant", FALLBACK_VARIANTS)
def test_what_our_decoder_lacks_goes_to_the_fallback_by_name(variant):
    config = plan(tiny_checkpoint(**FALLBACK_VARIANTS[variant]))
    assert config.decoder is None
    assert any(variant in note and "slower path" in note for note in config.notes)
    assert errors(config).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "dtype"), [("gemma2", "bfloat16"), ("qwen2", "float16"), ("starcoder2", "bfloat16")]
)
@pytest.mark.parametrize("backend", ["reference", "flash"])
def test_sixteen_bits_cost_about_what_they_cost_transformers(family, dtype, backend, monkeypatch):
    config = plan(tiny_checkpoint(family, dtype))
    if backend == "flash":
        install_flash_double(monkeypatch)
        config = replace(config, backend="flash", layout=replace(config.layout, block_size=256))
    assert errors(config).mean() < 1.3 * transformers_error(config.folder, dtype)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("rows", [[], [2, 6]])
def test_only_the_rows_asked_for_get_logits(family, rows):
    config = plan(tiny_checkpoint(family))
    batch = Tables(config, 1, 7).batch({0: range(7)}, SEQUENCES)
    with closing(load_model(config, CoreShare(1))) as model:
        whole = model.forward(batch).copy()
        some = model.forward(replace(batch, logit_rows=np.array(rows, np.int32)))
        assert model.progress == 2 * len(config.layout.caches)
    np.testing.assert_allclose(some, whole[rows], atol=1e-5, strict=True)


def test_torch_divides_the_cores_with_the_other_busy_workers(tmp_path):
    config, board = plan(tiny_checkpoint()), tmp_path / "board"
    CoreShare.create_board(board)
    own, other = CoreShare(2, board, 0, host_cores=2), CoreShare(2, board, 1)
    own.set_busy(True)
    with closing(load_model(config, own)) as model:
        for busy, threads in ((True, 1), (False, 2)):
            other.set_busy(busy)
            model.forward(Tables(config, 1, 1).batch({0: range(1)}))
            assert torch.get_num_threads() == threads


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers_on_a_gpu(family):
    assert errors(plan(tiny_checkpoint(family), device="cuda")).max() < 1e-3


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", ["llama", "ministral", "gemma2", "gpt2"])
def test_flash_attn_matches_transformers_within_rounding(family):
    pytest.importorskip("flash_attn")
    config = plan(tiny_checkpoint(family, "bfloat16"), device="cuda", attention_backend="flash")
    assert errors(config).mean() < 1.5 * transformers_error(config.folder, "bfloat16")
