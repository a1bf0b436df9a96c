import itertools
import threading
from concurrent.futures import CancelledError
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn import functional

from llm_engine.backends.cpu.host import VARIANTS, host_instruction_sets
from llm_engine.backends.cpu.tower_kernels import attend_to_all, gelu_in_place
from llm_engine.spec.errors import RequestError, StartError
from llm_engine.vision import operations
from llm_engine.vision.threads import TowerThreads, spread
from llm_engine.vision.tower import VisionTower
from tests.support.families import plan
from tests.support.quantized_checkpoints import block_fp8, write_quantized
from tests.support.vision_models import (
    VISION_FAMILIES,
    altered_checkpoint,
    our_embeddings,
    picture,
    reference_embeddings,
    vision_checkpoint,
)

MANY_PATCHES = {"size": {"shortest_edge": 256, "longest_edge": 500 * 64}}


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_embeddings_equal_those_of_transformers(name):
    folder = vision_checkpoint(name)
    for image in (picture(), picture(9, 100, seed=1), picture(12, 1), picture(3, 12)):
        np.testing.assert_allclose(our_embeddings(plan(folder), image), reference_embeddings(folder, image), atol=2e-5)


def test_an_image_of_many_pieces_equals_transformers(tmp_path):
    folder, image = altered_checkpoint("qwen3_vl", tmp_path / "model", MANY_PATCHES), picture(170, 150)
    np.testing.assert_allclose(our_embeddings(plan(folder), image), reference_embeddings(folder, image), atol=2e-5)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3"])
def test_in_bfloat16_embeddings_are_close(name):
    folder = vision_checkpoint(name, "bfloat16")
    config, expected = plan(folder, dtype="bfloat16"), reference_embeddings(folder, picture())
    assert config.vision.dtype == "bfloat16"
    assert np.linalg.norm(our_embeddings(config, picture()) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "settings"), [("idefics3", None), ("qwen3_vl", MANY_PATCHES), ("gemma4", None)])
def test_the_number_of_threads_changes_no_bit(tmp_path, name, settings, dtype):
    config = plan(altered_checkpoint(name, tmp_path / "model", settings), dtype=dtype)
    limits = [lambda: 1, lambda: 2, lambda: 7, itertools.cycle([5, 1, 1, 3]).__next__]
    with closing(VisionTower(config)) as tower:
        assert len({tower.encode(picture(170, 150), threads) for threads in limits}) == 1


@pytest.fixture
def three_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_torch_has_one_thread_in_every_piece_whatever_the_process_has(three_torch_threads):
    together = threading.Barrier(3, timeout=60)

    def piece(_):
        together.wait()
        return torch.__config__.parallel_info()

    with closing(TowerThreads()) as threads:
        for report in threads.run(lambda: spread(piece, range(3)), lambda: 3):
            counts = [
                line.split(" : ")[1] for line in report.splitlines() if "_threads() :" in line and "interop" not in line
            ]
            assert set(counts) == {"1"}


def test_the_rest_of_the_process_keeps_its_settings_and_its_random_numbers(three_torch_threads):
    config, state, in_new_thread = plan(vision_checkpoint("gemma3"), dtype="bfloat16"), torch.get_rng_state(), []
    our_embeddings(config, picture())
    thread = threading.Thread(target=lambda: in_new_thread.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert (torch.get_num_threads(), in_new_thread) == (3, [3])
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failing_piece_fails_its_job_and_the_next_job_has_all_threads():
    together = threading.Barrier(3, timeout=60)
    with closing(TowerThreads()) as threads:
        with pytest.raises(ZeroDivisionError):
            threads.run(lambda: spread(lambda n: spread(lambda m: 1 // (m - n), range(9)), range(5, 20)), lambda: 3)
        assert sorted(threads.run(lambda: spread(lambda _: together.wait(), range(3)), lambda: 3)) == [0, 1, 2]


def test_closing_ends_a_job_at_its_next_piece():
    threads, done = TowerThreads(), []

    def piece(index):
        done.append(index)
        threads.close()

    with pytest.raises(CancelledError):
        threads.run(lambda: spread(piece, range(9)), lambda: 1)
    assert done == [0]


@pytest.mark.parametrize(
    "isa", [each for each in VARIANTS if each.name in host_instruction_sets()], ids=lambda i: i.name
)
def test_attention_and_gelu_equal_torchs_with_every_instruction_set(isa):
    dtype, error = getattr(torch, isa.operand_dtype), 0.03 if isa.dot else 1e-5
    generator = torch.Generator().manual_seed(0)
    for patches in (1, 256, 701):
        inputs = [torch.randn(rows, 72, generator=generator).to(dtype) for rows in (203, patches, patches)]
        ours = torch.from_numpy(attend_to_all(isa, *map(operations._as_array, inputs), 0.3)).view(dtype)
        expected = functional.scaled_dot_product_attention(*(each.double() for each in inputs), scale=0.3)
        np.testing.assert_allclose(ours.double(), expected, atol=error)
    x = 4 * torch.randn(5, 83, generator=generator).to(dtype)
    expected = functional.gelu(x.double(), approximate="tanh")
    gelu_in_place(isa, operations._as_array(x))
    np.testing.assert_allclose(x.double(), expected, atol=error)


def test_query_heads_may_share_their_keys():
    queries, keys, values = (torch.randn(1, heads, 1100, 16) for heads in (4, 2, 2))
    with closing(TowerThreads()) as threads:
        output, _ = threads.run(lambda: operations._attend(None, queries, keys, values, None, 0.25), lambda: 2)
    expected = functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
    np.testing.assert_allclose(output, expected.transpose(1, 2), atol=1e-5)


def test_a_tower_that_is_stored_quantised_gives_the_embeddings_of_its_values(tmp_path):
    quantized, exact = write_quantized(vision_checkpoint("mistral3"), tmp_path, block_fp8([32, 32]))
    config = plan(quantized)
    assert config.weight_formats
    np.testing.assert_allclose(our_embeddings(config, picture()), reference_embeddings(exact, picture()), atol=1e-4)


def test_quantising_the_text_model_leaves_the_tower_as_it_is():
    plain, quantized = plan(vision_checkpoint()), plan(vision_checkpoint(), quantization="int8")
    assert quantized.weight_formats and quantized.vision == plain.vision


def test_embeddings_that_are_not_finite_end_the_request(tmp_path):
    name = "model.connector.modality_projection.proj.weight"
    folder = altered_checkpoint(
        "idefics3", tmp_path / "model", tensors=lambda stored: stored | {name: stored[name] / 0}
    )
    with pytest.raises(RequestError, match="NaN or infinity"):
        our_embeddings(plan(folder), picture())


@pytest.mark.parametrize("saved_over", ["model.text_model.norm.weight", "model.vision_model.post_layernorm.weight"])
def test_files_that_were_saved_over_serve_only_if_their_tower_is_the_same(tmp_path, monkeypatch, saved_over):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path / "cache"))
    folder = altered_checkpoint("idefics3", tmp_path / "model")
    config = plan(folder)
    later = altered_checkpoint("idefics3", tmp_path / "later", tensors=lambda t: t | {saved_over: 2 * t[saved_over]})
    (later / "model.safetensors").replace(folder / "model.safetensors")
    if "text_model" in saved_over:
        expected = reference_embeddings(vision_checkpoint(), picture())
        np.testing.assert_allclose(our_embeddings(config, picture()), expected, atol=2e-5)
    else:
        with pytest.raises(StartError, match="has changed since the start"):
            VisionTower(config)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_on_a_gpu_embeddings_equal_those_of_transformers(name):
    folder = vision_checkpoint(name)
    ours = our_embeddings(plan(folder, "reference", device="cuda"), picture())
    np.testing.assert_allclose(ours, reference_embeddings(folder, picture()), atol=1e-3)
