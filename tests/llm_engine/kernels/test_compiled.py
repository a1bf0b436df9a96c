"""The decoder on the tuned path, stepped by hand."""

import ast
import pickle
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import llm_engine
from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.codegen import jit
from llm_engine.backends.cpu.decoder import CompiledDecoder, prepare
from llm_engine.config import EngineOptions
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support import reference
from tests.support.checkpoints import SMOLLM2, TUNED_FAMILIES, VOCAB_SIZE, WINDOW, tiny_checkpoint
from tests.support.stepping import Tables, model_logprobs
from tests.support.variants import AWKWARD, TUNED_VARIANTS

# The longest crosses an edge of attention's segments, or two without bfloat16 products.
LENGTHS = (1, WINDOW - 1, WINDOW + 1, 47, 530)
SEQUENCES = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in LENGTHS]
RUNNABLE = [isa for isa in host.VARIANTS if host.host_features() >= set(isa.features)]
SETUPS = [(isa, dtype) for isa in RUNNABLE for dtype in ("bfloat16", "float32") if dtype == "bfloat16" or not isa.dot]


def plan(folder, **options):
    options = {"device": "cpu", "num_blocks": 900, "token_budget": 640, "max_model_len": 1024} | options
    config = plan_engine(EngineOptions(str(folder), **options))
    assert config.decoder is not None
    return config


def awkward_config(isa, dtype):
    return replace(plan(tiny_checkpoint(dtype="bfloat16", **AWKWARD), dtype=dtype), arithmetic=isa.arithmetic)


def open_model(config, threads=1):
    """Every slot of the pool starts as a stale NaN, which must never reach a result."""
    model, layout = CompiledDecoder(config, CoreShare(threads)), config.layout
    slots = np.arange((config.num_blocks + 1) * layout.block_size, dtype=np.int32)
    size_bytes = len(layout.groups[0].layers) * layout.kv_heads * len(slots) * layout.page.head_bytes(layout.kv_dtype)
    model.kv.write(0, slots, range(layout.kv_heads), memoryview(b"\xff" * size_bytes))
    return closing(model)


def run(config, sequences=SEQUENCES, chunk=100, threads=1):
    with open_model(config, threads) as model:
        return np.concatenate(model_logprobs(model, config, sequences, chunk))


def expected(folder, sequences=SEQUENCES, dtype="float32"):
    return np.concatenate([reference.logprobs(folder, sequence, dtype) for sequence in sequences])


def assert_matches_transformers(config):
    exact = expected(config.folder)
    error = np.abs(run(config) - exact)
    if config.layout.dtype == "float32":
        assert error.max() < 1e-3
    else:
        assert error.mean() <= np.abs(expected(config.folder, dtype=config.layout.dtype) - exact).mean()


@pytest.mark.slow
@pytest.mark.parametrize("family", TUNED_FAMILIES)
def test_each_family_matches_transformers(family):
    assert_matches_transformers(plan(tiny_checkpoint(family)))


@pytest.mark.slow
@pytest.mark.parametrize("variant", TUNED_VARIANTS)
def test_each_setting_of_a_config_is_followed(variant):
    assert_matches_transformers(plan(tiny_checkpoint(**TUNED_VARIANTS[variant]), dtype="float32"))


@pytest.mark.slow
@pytest.mark.full_tiles
def test_float16_costs_no_more_than_it_costs_transformers():
    assert_matches_transformers(plan(tiny_checkpoint("qwen2", "float16")))


@pytest.mark.slow
@pytest.mark.parametrize(("isa", "dtype"), SETUPS, ids=lambda each: getattr(each, "name", each))
@pytest.mark.full_tiles
class TestEachInstructionSet:
    def test_awkward_sizes_match_transformers(self, isa, dtype):
        assert_matches_transformers(awkward_config(isa, dtype))

    def test_no_bit_depends_on_chunks_batches_or_threads(self, isa, dtype):
        config = awkward_config(isa, dtype)
        alone = np.concatenate([run(config, [sequence], chunk=len(sequence)) for sequence in SEQUENCES])
        assert np.isfinite(alone).all()
        for chunk, threads in ((1, 2), (7, 3), (16, 1), (129, 5)):
            assert (run(config, chunk=chunk, threads=threads) == alone).all()

    @pytest.mark.parametrize("computed", [1, 64, 101, 287])
    def test_no_bit_changes_in_a_hand_off(self, isa, dtype, computed):
        config, sequences = awkward_config(isa, dtype), SEQUENCES[-1:] * 2
        layout, tables, heads = config.layout, Tables(config, 2, 320), range(config.layout.kv_heads)
        with open_model(config) as sender, open_model(config) as receiver:
            whole = sender.forward(tables.batch({0: range(computed + 20)}, sequences))
            for roi in layout.needed_rois(computed):
                data, positions = memoryview(bytearray(layout.roi_bytes(roi, len(heads)))), range(roi.start, roi.end)
                assert sender.kv.read(roi.group, tables.slots(0, roi.group, positions), heads, data)
                receiver.kv.write(roi.group, tables.slots(1, roi.group, positions), heads, data.toreadonly())
            for span in (range(computed, computed + 2), range(computed + 2, computed + 20)):
                assert (receiver.forward(tables.batch({1: span}, sequences)) == whole[span]).all()


@pytest.mark.slow
@pytest.mark.full_tiles
def test_no_bit_of_an_int8_cache_depends_on_chunks_batches_or_threads():
    config = plan(tiny_checkpoint(dtype="bfloat16", **AWKWARD), kv_cache_dtype="int8")
    alone = np.concatenate([run(config, [sequence], chunk=len(sequence)) for sequence in SEQUENCES])
    exact = expected(config.folder)
    assert (np.exp(exact) * (exact - alone)).sum(-1).mean() < 0.005
    for chunk, threads in ((1, 2), (7, 3), (129, 5)):
        assert (run(config, chunk=chunk, threads=threads) == alone).all()


@pytest.mark.parametrize("rows", [[], [46], [0, 20, 21, 55]])
def test_rows_without_logits_still_leave_their_kv(rows):
    config = plan(tiny_checkpoint("gemma2"))
    tables, sequences = Tables(config, 2, 64), SEQUENCES[-1:-3:-1]
    first, second = (
        tables.batch(spans, sequences) for spans in ({0: range(47), 1: range(9)}, {0: range(47, 50), 1: range(9, 10)})
    )
    with open_model(config) as complete, open_model(config) as sparing:
        some = sparing.forward(replace(first, logit_rows=np.array(rows, np.int32)))
        assert np.array_equal(some, complete.forward(first)[rows])
        assert np.array_equal(sparing.forward(second), complete.forward(second))


def test_a_buffer_of_the_wrong_size_is_refused():
    with open_model(plan(tiny_checkpoint())) as model, pytest.raises(ValueError, match="not the KV of 16 tokens"):
        model.kv.read(0, np.arange(16, dtype=np.int32), range(2), memoryview(bytearray(64)))


def test_kernels_that_this_host_lacks_are_refused():
    with pytest.raises(StartError, match="cannot run the kernels cpu/avx2/0"):
        prepare(replace(plan(tiny_checkpoint()), arithmetic="cpu/avx2/0"))


@pytest.mark.full_tiles
def test_a_prepared_model_loads_without_torch_the_checkpoint_or_the_compiler():
    config = plan(tiny_checkpoint())
    prepare(config)
    script = """if True:
        import pickle, sys
        from llm_engine.parallel.cores import CoreShare
        from llm_engine.backends.cpu.codegen import jit
        from llm_engine.backends.cpu.decoder import CompiledDecoder
        del jit.compile_object
        model = CompiledDecoder(pickle.load(sys.stdin.buffer), CoreShare(3))  # left open: the exit must not hang
        print("torch" in sys.modules)
    """
    moved = pickle.dumps(replace(config, folder="/nowhere"))
    assert subprocess.check_output([sys.executable, "-c", script], input=moved, timeout=120) == b"False\n"


@pytest.mark.slow
@pytest.mark.full_tiles
def test_a_real_model_is_exact_in_float32_and_no_worse_than_transformers_in_bfloat16():
    from tokenizers import Tokenizer

    config = plan(SMOLLM2, num_blocks=64)
    text = (Path(__file__).parents[3] / "LICENSE").read_text()
    sequences = [Tokenizer.from_file(f"{config.folder}/tokenizer.json").encode(" ".join(text.split())).ids[:300]]
    exact = expected(SMOLLM2, sequences)
    assert config.layout.dtype == "bfloat16"
    ours, theirs = (
        np.abs(run(config, sequences, threads=2) - exact),
        np.abs(expected(SMOLLM2, sequences, "bfloat16") - exact),
    )
    assert ours.mean() <= theirs.mean()
    wide = np.abs(run(plan(SMOLLM2, num_blocks=64, dtype="float32"), sequences, threads=2) - exact)
    assert wide.max() < 1e-3


def test_cached_kernels_are_keyed_by_every_file_that_gives_them_a_constant():
    root = Path(llm_engine.__file__).parent
    hashed = {path for pattern in jit._SOURCES for path in root.glob(pattern)}
    kernel_files = [path for path in hashed if "codegen.values import" in path.read_text()]
    imports = [node for path in kernel_files for node in ast.parse(path.read_text()).body]
    givers = {
        root.parent / f"{node.module.replace('.', '/')}.py"
        for node in imports
        if isinstance(node, ast.ImportFrom) and node.module.startswith("llm_engine.")
        if any(each.name.isupper() for each in node.names)
    }
    assert root / "spec/formats.py" in givers
    assert givers <= hashed
