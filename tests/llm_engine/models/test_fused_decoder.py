"""The fused decoder and its padded decode steps must equal the plain decoder, on a GPU and on CPU tensors."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.adapters import peft_adapter
from tests.support.checkpoints import EXPERT_FAMILIES, TUNED_FAMILIES, VOCAB_SIZE, tiny_checkpoint
from tests.support.dense_families import DENSE_FAMILIES
from tests.support.expert_families import published_checkpoint
from tests.support.flash_double import install_flash_double
from tests.support.stepping import Tables
from tests.support.triton_kernels import IN_INTERPRETER, INTERPRETED, ON_GPU, on_each_device, recorded_launches
from tests.support.variants import TUNED_VARIANTS
from tests.support.vision_models import vision_checkpoint

# isort: split
from llm_engine.backends.base import NextStep
from llm_engine.backends.cuda import decoder as fused_decoder
from llm_engine.backends.cuda import graphs as decode_graphs
from llm_engine.backends.cuda import step_buffer
from llm_engine.backends.cuda.decoder import FusedDecoder
from llm_engine.backends.cuda.triton_attention import TritonAttention
from llm_engine.backends.torch import model as torch_model
from llm_engine.backends.torch.decoder import TorchDecoder
from llm_engine.checkpoint.tensors import decoder_name
from llm_engine.config import EngineOptions
from llm_engine.core.image_rows import SequenceImages, with_images
from llm_engine.core.loader import load_model, prepare_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.adapters import import_adapter
from llm_engine.planning.plan import plan_engine
from llm_engine.sampling.device_check import checked_sampler
from llm_engine.sampling.sampler import ScoreTask
from llm_engine.spec.images import PromptImage
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling

SEQUENCES = np.random.default_rng(0).integers(3, VOCAB_SIZE, (3, 20)).tolist()
STEPS = [  # Two prompts, a prompt beside single tokens, and decode steps with and without padding.
    {0: range(2), 2: range(3)},
    {2: range(3, 4), 1: range(3), 0: range(2, 3)},
    {0: range(3, 4), 1: range(3, 4), 2: range(4, 5)},
    {1: range(4, 5)},
]
MODELS = {family: {"family": family} for family in TUNED_FAMILIES if family not in EXPERT_FAMILIES} | TUNED_VARIANTS
MODELS |= {name: {"family": name} | each for name, each in DENSE_FAMILIES.items() if "gemma4" not in name}
INTERPRETED_MODELS = (
    "gemma3-two-rotaries",
    "biases-shards-float16",
    "phi4-mini",
    "olmo2",
)  # Between them they take every branch.
MIXTURES = "qwen2_moe", "qwen3_moe", "mixtral", "olmoe", "glm4_moe"
only_on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])


class Rerunner:
    """Without CUDA, a step is run again in place of a graph's replay, on the views that it had at its capture."""

    def __init__(self, attention):
        self.attention = attention

    def capture(self, run):
        captured = self.attention.inputs

        def replay():
            self.attention.inputs = captured
            run()

        return replay


@pytest.fixture(autouse=True)
def graphs_without_cuda(monkeypatch):
    def graphs(config, attention, step):
        with monkeypatch.context() as patch:
            if config.device != "cuda":
                patch.setattr(decode_graphs, "GraphRecorder", lambda: Rerunner(attention))
            return decode_graphs.DecodeGraphs(config, attention, step)

    threads = torch.get_num_threads()
    monkeypatch.setattr(fused_decoder, "DecodeGraphs", graphs)
    if INTERPRETED:  # Each program and each tile takes the interpreter milliseconds.
        monkeypatch.setattr("llm_engine.backends.cuda.kernels.attention._MAX_SPLITS", 2)
        monkeypatch.setattr("llm_engine.backends.cuda.attention_check._LONG_CONTEXT", 20)
        monkeypatch.setattr(fused_decoder, "pairwise", lambda sizes: [sizes[:2]])  # The start checks only one graph.
    yield
    torch.set_num_threads(threads)


def plan(device, model="llama", folder=None, **options):
    budget = 100 if device == "cuda" else 5  # It also limits the prompt of the check at start.
    options = {"dtype": "float32", "num_blocks": 40, "token_budget": budget, "max_num_seqs": 4} | options
    folder = str(folder or tiny_checkpoint(**MODELS.get(model, {"family": model})))
    config = plan_engine(EngineOptions(folder, device="cpu", attention_backend="reference", **options))
    return replace(config, device=device, backend="triton")


def fused(config, all_reduce=None):
    return closing(FusedDecoder(config, CoreShare(1), all_reduce))


def plain(config, all_reduce=None):
    return closing(TorchDecoder(replace(config, backend="reference"), CoreShare(1), all_reduce))


def batches(config, steps=STEPS):
    return [Tables(config, 3, 20).batch(spans, SEQUENCES) for spans in steps]


def assert_equals_plain(model, config, steps=None, tolerance=2e-4):
    with plain(config) as expected:
        for batch in steps or batches(config):
            np.testing.assert_allclose(model.forward(batch), expected.forward(batch), atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("device", "model"),
    [
        *(pytest.param("cpu", model, marks=IN_INTERPRETER) for model in INTERPRETED_MODELS),
        *(pytest.param("cuda", model, marks=ON_GPU) for model in MODELS),
    ],
)
def test_eager_steps_and_padded_steps_equal_the_plain_decoder(device, model):
    config = plan(device, model)
    steps = batches(config)
    steps[0] = replace(steps[0], logit_rows=np.zeros(0, np.int32))
    steps[2] = replace(steps[2], logit_rows=np.array([0, 2], np.int32))
    with fused(config) as subject:
        assert subject.uses_kernels and [subject.graphs.covers(batch) for batch in steps] == [False, False, True, True]
        assert_equals_plain(subject, config, steps)
        assert subject.progress >= len(steps) * len(config.layout.caches)


@on_each_device
def test_new_weights_are_written_where_the_graphs_read_them(device):
    config = plan(device, "biases-shards-float16")
    folder = tiny_checkpoint(**MODELS["biases-shards-float16"], seed=1)
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    other = replace(config, folder=str(folder))

    def addresses():
        held = [*subject._vectors.values(), *(matrix.weights for matrix in subject._matrices.values())]
        held += [linear._bias for linear in subject._linears.values() if linear._bias is not None]
        return [tensor.data_ptr() for tensor in held]

    with fused(config) as subject:
        before = addresses()
        subject.write_weights({decoder_name(name, "model."): each for name, each in tensors.items()})
        assert subject.graphs and addresses() == before
        assert_equals_plain(subject, other, batches(config, [{0: range(2)}, {0: range(2, 3)}]))


def experts_plan(device, model, **options):
    folder = published_checkpoint(model) if model == "glm4_moe" else tiny_checkpoint(model)
    return plan(device, folder=folder, **options)


@pytest.mark.parametrize(
    ("device", "model", "quantization"),
    [
        pytest.param("cpu", "qwen2_moe", "none", marks=IN_INTERPRETER),
        *(pytest.param("cuda", model, "none", marks=ON_GPU) for model in MIXTURES),
        *(pytest.param("cuda", "qwen2_moe", quantization, marks=ON_GPU) for quantization in ("int8", "int4")),
    ],
)
def test_experts_run_in_grouped_products_and_in_graphs(device, model, quantization):
    config = experts_plan(device, model, quantization=quantization, max_num_seqs=3 if device == "cuda" else 1)
    prepare_model(config)
    steps = STEPS if device == "cuda" else [{0: range(3)}, {0: range(3, 4)}]
    with fused(config) as subject:
        assert subject.graphs
        assert_equals_plain(subject, config, batches(config, steps))


@on_each_device
def test_experts_of_different_formats_run_one_by_one_and_without_graphs(device, caplog):
    config = plan(device, "mixtral", quantization="int4", token_budget=2)
    odd = config.graph.operations[1].experts[2].out.name
    config = replace(config, weight_formats=config.weight_formats | {odd: config.weight_formats["lm_head"]})
    prepare_model(config)
    with fused(config) as subject:
        assert subject.uses_kernels and not subject.graphs and "experts differ in their formats" in caplog.text
        assert_equals_plain(subject, config, batches(config, [{0: range(2)}]))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_GPU)])
def test_experts_take_adapters_new_weights_and_a_share_of_their_columns(device):
    pytest.importorskip("peft")
    config, other = plan(device, "qwen2_moe"), tiny_checkpoint("qwen2_moe", seed=1)
    adapter = import_adapter(config, "a", str(peft_adapter(tiny_checkpoint("qwen2_moe"))), print).id
    steps = [replace(step, adapters=(adapter,) * len(step.table_rows)) for step in batches(config)]
    tensors = load_file(other / "model.safetensors")
    with fused(config) as subject:
        assert_equals_plain(subject, config, steps)
        subject.write_weights({decoder_name(name, "model."): each for name, each in tensors.items()})
        assert_equals_plain(subject, replace(config, folder=str(other)))
    config, ours, theirs = shard_config(config, 1, 2), [], []
    with fused(config, ours.append) as subject, plain(config, theirs.append) as expected:
        for model in (subject, expected):
            model.forward(batches(config)[0])
        assert subject.uses_kernels and ours
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
@on_each_device
def test_steps_with_adapters_run_the_kernels_without_graphs(device):
    pytest.importorskip("peft")  # A machine with a GPU may have only what serving needs.
    config = plan(device)
    adapter = import_adapter(config, "a", str(peft_adapter(tiny_checkpoint())), print).id
    *steps, last = batches(config)
    steps = [replace(step, adapters=tuple("" if row == 2 else adapter for row in step.table_rows)) for step in steps]
    with fused(config) as subject:
        assert subject.uses_kernels and subject.graphs.covers(steps[2])
        assert_equals_plain(subject, config, [*steps, last])
        assert np.abs(subject.forward(steps[0]).copy() - subject.forward(batches(config)[0])).max() > 0.5


@on_each_device
def test_quantised_weights_run_in_graphs(device):
    config = plan(device, quantization="int4")
    prepare_model(config)
    with fused(config) as subject:
        assert subject.graphs
        assert_equals_plain(subject, config)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=IN_INTERPRETER)])
def test_flash_attn_reads_prompts_and_our_kernels_decode_from_its_pages(device, monkeypatch):
    install_flash_double(monkeypatch)
    config = plan(device, "gemma2", dtype="float16", enforce_eager=True)
    config = replace(config, backend="flash", layout=replace(config.layout, block_size=256))
    with fused(config) as subject:
        assert subject.uses_kernels and not subject.graphs
        with recorded_launches() as launches:
            assert_equals_plain(subject, config, batches(config, STEPS[:3]), tolerance=0.1)
    assert sum(launch["kernel"].endswith(":_attend") for launch in launches) == len(config.layout.caches)


@on_each_device
def test_a_rank_starts_without_the_others_and_then_sums_what_a_plain_rank_sums(device):
    config, ours, theirs = shard_config(plan(device), 1, 2), [], []
    with fused(config, ours.append) as subject, plain(config, theirs.append) as expected:
        assert subject.uses_kernels and not subject.graphs and not ours
        for model in (subject, expected):
            assert len(model.forward(batches(config)[0])) == 0
    assert len(ours) == 2 * len(config.layout.caches)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")


@on_each_device
@pytest.mark.parametrize(
    ("fault", "words"), [(no_compiler, "C compiler"), (lambda self, layer, q, scale, cap: q, "off by")]
)
def test_kernels_that_fail_or_differ_step_aside_with_a_warning(device, fault, words, monkeypatch, caplog):
    monkeypatch.setattr(TritonAttention, "attend_stored", fault)
    with fused(config := plan(device)) as subject:
        assert "without the Triton kernels" in caplog.text and words in caplog.text
        assert_equals_plain(subject, config)


@on_each_device
def test_attention_that_is_wrong_only_past_the_probes_length_steps_aside(device, monkeypatch, caplog):
    attend_stored = TritonAttention.attend_stored

    def slightly_wrong(self, *arguments):
        return attend_stored(self, *arguments) * (1.001 if self.inputs.positions.max() > 10 else 1)

    monkeypatch.setattr(TritonAttention, "attend_stored", slightly_wrong)
    with fused(plan(device, token_budget=2)) as subject:
        assert not subject.uses_kernels and "off by 0.1%" in caplog.text


@on_each_device
def test_graphs_that_differ_step_aside_and_leave_the_kernels(device, monkeypatch, caplog):
    run = decode_graphs.DecodeGraphs.run

    def wrong_if_padded(self, batch):
        return run(self, batch) * (1 if len(batch.table_rows) in self.sizes else 1.01)

    monkeypatch.setattr(decode_graphs.DecodeGraphs, "run", wrong_if_padded)
    monkeypatch.setattr(fused_decoder, "pairwise", pairwise)
    with fused(plan(device, token_budget=4)) as subject:
        assert subject.uses_kernels and not subject.graphs and "without CUDA graphs" in caplog.text


@on_each_device
def test_a_step_that_is_launched_ahead_takes_its_tokens_on_the_device(device, monkeypatch):
    monkeypatch.setattr(torch_model, "choose_sampler", checked_sampler)
    config = plan(device, token_budget=3)
    first, second = batches(config, [{0: range(1), 1: range(1), 2: range(1)}, {0: range(1, 2), 2: range(1, 2)}])
    following = NextStep(replace(second, token_ids=np.zeros(2, np.int32)), sources=[0, 2])
    tasks = [
        ScoreTask(row, SEQUENCES[row][1], 0) for row in range(3)
    ]  # Each of these "draws" the token that it is given.
    with fused(config) as subject, plain(config) as expected:
        ours = subject.overlap.step(first, tasks, following) + subject.overlap.step(None, tasks[:2], None)
        theirs = expected.step(first, tasks) + expected.step(second, tasks[:2])
    np.testing.assert_allclose([token.logprob for token in ours], [token.logprob for token in theirs], atol=2e-4)


@on_each_device
def test_overlap_that_feeds_other_tokens_steps_aside_and_leaves_the_graphs(device, monkeypatch, caplog):
    monkeypatch.setattr(torch_model, "choose_sampler", checked_sampler)
    monkeypatch.setattr(step_buffer, "FedBatch", type(None))  # The buffer then keeps the placeholders.
    with fused(plan(device, token_budget=1)) as subject:
        assert subject.graphs and not subject.overlap and "without overlapped steps" in caplog.text


@only_on_gpu
def test_compiled_kernels_are_kept_in_the_disk_cache(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", "")  # So it is put back afterwards.
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    folder = tiny_checkpoint(intermediate_size=112)  # No other test has compiled its activation.
    load_model(plan(device, folder=folder), CoreShare(1)).close()
    assert list(tmp_path.glob("triton/*/_gated_activation.cubin"))


@on_each_device
def test_attention_that_fails_under_transformers_steps_aside(device, monkeypatch, caplog):
    config = plan(device, "gpt2")
    with closing(load_model(config, CoreShare(1))) as sound:
        assert "Running more slowly" not in caplog.text
        expected = sound.forward(batches(config)[0])
    monkeypatch.setattr(TritonAttention, "attend_stored", no_compiler)
    with closing(load_model(config, CoreShare(1))) as subject:
        assert "without the attention backend triton" in caplog.text
        np.testing.assert_allclose(subject.forward(batches(config)[0]), expected, atol=2e-4)


class Trace(TorchDispatchMode):
    """A trace lists the torch operations that launch something on the device, and counts the copies from the host."""

    def __init__(self):
        super().__init__()
        self.launches, self.uploads = [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        result = operation(*arguments, **(named or {}))
        if not operation.is_view and "empty" not in str(operation) and getattr(result, "is_meta", False):
            self.launches.append(operation)
            self.uploads += any(isinstance(each, torch.Tensor) and each.is_cpu for each in arguments)
        return result


def pass_the_checks(monkeypatch):
    for check in ("passes_self_check", "passes_tight_check"):
        monkeypatch.setattr(fused_decoder, check, lambda *arguments: True)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen2_moe", "glm4_moe"])
def test_a_mixture_decodes_with_no_wait_and_with_the_same_launches_for_any_batch(model, monkeypatch):
    pass_the_checks(monkeypatch)
    config, launches = experts_plan("meta", model, dtype="bfloat16", enforce_eager=True), []
    with fused(config) as subject:
        for batch in batches(config)[2:]:
            with recorded_launches(run=False) as kernels, Trace() as trace:
                subject.device_logits(batch)
            launches.append(([each["kernel"] for each in kernels], trace.launches))
    assert launches[0] == launches[1]


@pytest.mark.slow
@pytest.mark.parametrize("model", INTERPRETED_MODELS)
def test_a_decode_step_has_one_upload_no_wait_and_at_most_twelve_launches_a_layer(model, monkeypatch):
    """Tensors on the meta device have no values, so a wait for one, or a shape that depends on one, raises an error."""
    pass_the_checks(monkeypatch)
    config = plan("meta", model, dtype="bfloat16", enforce_eager=True)
    with fused(config) as subject, recorded_launches(run=False) as kernels, Trace() as trace:
        assert subject.device_logits(batches(config)[2]).shape == (3, VOCAB_SIZE)
    around_the_layers = 12  # the upload, the embedding, the last norm and the logits, with their scale and soft cap
    assert trace.uploads == 1
    a_layer = 12 if model == "olmo2" else 10  # OLMo norms its queries and its keys across all heads.
    assert len(kernels) + len(trace.launches) <= a_layer * len(config.layout.caches) + around_the_layers


@only_on_gpu
def test_no_step_waits_for_the_gpu_and_graphs_change_no_bit(device):
    config = plan(device, "gemma2", dtype="bfloat16")
    with fused(config) as graphs, fused(replace(config, enforce_eager=True)) as eager:
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = [[model.device_logits(batch).clone() for batch in batches(config)] for model in (graphs, eager)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert graphs.graphs and not eager.graphs
    torch.testing.assert_close(*logits, atol=0, rtol=0)


@on_each_device
def test_after_an_image_the_graphs_take_its_rotary_positions(device):
    options = {"dtype": "float32", "num_blocks": 40, "token_budget": 5, "max_num_seqs": 4}
    config = plan_engine(EngineOptions(str(vision_checkpoint("qwen3_vl")), None, "cpu", **options))
    config, vision = replace(config, device=device, backend="triton"), config.vision
    image = PromptImage(b"image", 0, 4, 4, columns=2)
    request = EngineRequest("", [vision.token_id] * 4 + [5], Sampling(1), images=(image,))
    embeddings = np.random.default_rng(0).normal(size=vision.embedding_bytes(image) // 4).astype(np.float32)
    sequences = [SequenceImages(request, {image.digest: embeddings.tobytes()})]
    spans = range(5), range(5, 6), range(6, 8)
    steps = [with_images(batch, sequences, vision) for batch in batches(config, [{0: span} for span in spans])]
    assert steps[1].images.rotary_positions.tolist() == [[3]] * 3
    with fused(config) as subject:
        assert subject.uses_kernels and subject.graphs.covers(steps[1])
        assert_equals_plain(subject, config, steps)
