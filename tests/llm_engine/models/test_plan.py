import json
import os
import subprocess
import sys
from typing import get_args

import msgspec
import pytest
from safetensors.torch import load_file, save_file

from llm_engine.backends.cpu import host as kernels_host
from llm_engine.config import EngineConfig, EngineOptions, InstructionSet
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning import compute, machine
from llm_engine.planning.machine import Gpu
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import GIB, MIB
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import EOS_ID, SMOLLM2, tiny_checkpoint

GPU = Gpu("Test GPU", 9, free_bytes=15 * GIB, total_bytes=16 * GIB)


def plan(model, workers=1, **options):
    return plan_engine(EngineOptions(str(model), **options), workers)


def says(config, words):
    return any(words in note for note in config.notes)


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """Sets the machine that plans are made for: by default 20 GiB and no GPU."""

    def describe(free_bytes=20 * GIB, gpus=(), total_bytes=32 * GIB):
        monkeypatch.setattr(machine, "total_memory_bytes", lambda: total_bytes)
        monkeypatch.setattr(machine, "free_memory_bytes", lambda: free_bytes)
        monkeypatch.setattr(machine, "find_gpus", lambda: list(gpus))
        monkeypatch.setattr(machine, "has_gpu_driver", lambda: bool(gpus))

    describe()
    return describe


def test_the_default_model_gets_the_tuned_path_and_a_capped_pool():
    config = plan(SMOLLM2, workers=2)
    assert (config.device, config.backend, config.layout.dtype, config.notes) == ("cpu", "cpu", "bfloat16", ())
    assert (config.max_model_len, config.token_budget, config.max_num_seqs) == (8192, 256, 256)
    assert config.num_blocks == 2 * GIB // (16 * 30 * 3 * 64 * 2 * 2)
    assert msgspec.json.decode(msgspec.json.encode(config), type=EngineConfig) == config


def test_a_warm_plan_imports_neither_torch_nor_transformers():
    expected = plan(SMOLLM2).fingerprint
    script = (
        "import sys; from llm_engine.planning.plan import *; import llm_engine.core.loader;"
        "print(plan_engine(EngineOptions(device='cpu')).fingerprint, {'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [expected, "set()"]


@pytest.mark.parametrize(
    ("stored", "options", "dtype", "weight_dtype", "noted"),
    [
        ("float32", {}, "float32", "float32", False),
        ("float16", {}, "float16", "float16", False),
        ("bfloat16", {"dtype": "float32"}, "float32", "bfloat16", False),
        ("bfloat16", {"dtype": "float32", "attention_backend": "reference"}, "float32", "float32", False),
        ("float32", {"dtype": "bfloat16"}, "bfloat16", "bfloat16", True),
        ("float16", {"dtype": "bfloat16"}, "bfloat16", "bfloat16", True),
    ],
)
def test_weights_are_rounded_only_on_request_and_with_a_note(stored, options, dtype, weight_dtype, noted):
    config = plan(tiny_checkpoint(dtype=stored), **options)
    assert (config.layout.dtype, config.weight_dtype, says(config, "rounded")) == (dtype, weight_dtype, noted)


def test_the_dtype_is_that_of_the_tensors_whatever_the_config_says(own_checkpoint):
    folder = own_checkpoint(dtype="bfloat16")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].float()}, folder / "model.safetensors")
    assert plan(folder).weight_dtype == "float32"


def test_a_stored_head_that_differs_from_the_embeddings_is_not_tied(own_checkpoint):
    assert not plan(own_checkpoint({"tie_word_embeddings": True})).decoder.tied_embeddings


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_fingerprint_ignores_the_path_and_the_sizes(family, own_checkpoint):
    moved = plan(own_checkpoint(family=family), num_blocks=9, token_budget=7, prefix_cache=False)
    assert moved.fingerprint == plan(tiny_checkpoint(family)).fingerprint


def test_the_fingerprint_follows_all_that_shapes_kv(own_checkpoint):
    configs = [
        plan(tiny_checkpoint()),
        plan(tiny_checkpoint(seed=1)),
        plan(tiny_checkpoint(), dtype="bfloat16"),
        plan(tiny_checkpoint(), attention_backend="reference"),
        plan(tiny_checkpoint(), kv_cache_dtype="int8"),
        plan(own_checkpoint({"rms_norm_eps": 1e-3})),
        plan(own_checkpoint({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}})),
        plan(tiny_checkpoint("mistral")),
        plan(own_checkpoint({"sliding_window": 9}, family="mistral")),
        plan(tiny_checkpoint("gpt2")),
        plan(own_checkpoint({"scale_attn_weights": False}, family="gpt2")),
    ]
    assert len({config.fingerprint for config in configs}) == len(configs)


def test_weights_replaced_in_place_get_a_new_name_and_stop_a_late_worker(own_checkpoint):
    folder = own_checkpoint()
    before, path = plan(folder), folder / "model.safetensors"
    stat = path.stat()
    path.write_bytes((tiny_checkpoint(seed=1) / "model.safetensors").read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert plan(folder).weights_id == plan(tiny_checkpoint(seed=1)).weights_id != before.weights_id
    with pytest.raises(StartError, match="have changed"):
        load_model(before, CoreShare(1))


def test_a_late_worker_on_the_fallback_refuses_an_edited_config(own_checkpoint):
    path = own_checkpoint(family="gpt2") / "config.json"
    before = plan(path.parent)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scale_attn_weights": False}))
    with pytest.raises(StartError, match="has changed"):
        load_model(before, CoreShare(1))


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    first = plan(tiny_checkpoint())
    entries = list(tmp_path.glob("*/*"))
    for path in entries:
        path.write_bytes(path.read_bytes()[:20])
    assert entries and plan(tiny_checkpoint()) == first


@pytest.mark.parametrize(
    ("stated", "defaults", "end_ids"),
    [
        ({}, {}, (EOS_ID,)),
        ({"do_sample": True, "top_p": 0.9, "top_k": 20, "min_p": None}, {"top_p": 0.9, "top_k": 20}, (EOS_ID,)),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}, (EOS_ID,)),
        ({"temperature": 0.7, "eos_token_id": [7, 9, 10**6]}, {"temperature": 0.7}, (7, 9, EOS_ID)),
    ],
)
def test_defaults_and_end_tokens_come_from_the_checkpoint(own_checkpoint, stated, defaults, end_ids):
    folder = own_checkpoint()
    (folder / "generation_config.json").write_text(json.dumps(stated), encoding="utf-8-sig")
    config = plan(folder)
    assert (config.sampling_defaults, config.eos_token_ids) == (defaults, end_ids)


def test_a_config_saved_with_a_byte_order_mark_reads_the_same(own_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTERCTL_CACHE", str(tmp_path))
    folder = own_checkpoint(family="gpt2")
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert plan(folder).fingerprint == plan(tiny_checkpoint("gpt2")).fingerprint


def test_yarn_extends_the_context_and_longrope_does_not(own_checkpoint):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
    assert plan(own_checkpoint({"rope_parameters": yarn})).max_model_len == 8192
    longrope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    config = plan(own_checkpoint({"rope_parameters": longrope, "original_max_position_embeddings": 512}, family="phi3"))
    assert config.max_model_len == 512 and says(config, "LongRoPE")


def test_the_pool_is_no_larger_than_its_sequences_can_fill():
    config = plan(tiny_checkpoint(), max_model_len=100, token_budget=5)
    assert (config.max_num_seqs, config.num_blocks) == (5, 5 * 7)


def test_a_small_pool_is_respected_and_shortens_sequences_with_a_note():
    config = plan(tiny_checkpoint(), num_blocks=10)
    assert (config.num_blocks, config.max_model_len) == (10, 160)
    assert says(config, "limited to 160 tokens")
    with pytest.raises(StartError, match=r"161 tokens needs 11 KV blocks .* has 10"):
        plan(tiny_checkpoint(), num_blocks=10, max_model_len=161)


def test_the_pools_of_all_workers_leave_half_the_memory(host):
    host(free_bytes=4 * GIB)
    config = plan(SMOLLM2, workers=4)
    assert GIB < 4 * config.num_blocks * config.layout.block_bytes < 2 * GIB


def test_what_does_not_fit_is_refused_with_the_sizes(host):
    host(free_bytes=400 * MIB)
    with pytest.raises(StartError, match=r"does not fit in memory: its weights take 256.6 MiB .* 400.0 MiB is free"):
        plan(SMOLLM2)
    host(free_bytes=2 * GIB)
    with pytest.raises(StartError, match=r"--num-blocks 10000 takes 3.4 GiB"):
        plan(SMOLLM2, num_blocks=10_000)


def test_padding_is_reported():
    assert says(plan(tiny_checkpoint("ministral")), "17%")


@pytest.fixture
def installed(monkeypatch):
    """Holds the versions of the packages that plans find."""
    versions = {"triton": "3.7.1"}
    monkeypatch.setattr(compute, "_installed", versions.get)
    return versions


def test_each_gpu_has_a_pool_from_its_own_free_memory_and_its_own_measured_step(host):
    host(gpus=[GPU, GPU._replace(id="3", free_bytes=10 * GIB), GPU._replace(id="5", name="Other GPU")])
    options = EngineOptions(SMOLLM2, gpu_memory_utilization=1)
    config = plan_engine(options, 3, measure=lambda config, *_: [config.weight_bytes + n * GIB for n in (1, 1, 2)])
    roomy, fuller, costlier, both = (
        config.on_gpus(ids).num_blocks * config.layout.block_bytes / GIB for ids in (["0"], ["3"], ["5"], ["0", "5"])
    )
    assert (roomy - fuller, roomy - costlier, both) == pytest.approx((5, 1.1, costlier), abs=0.01)
    assert config.num_blocks == config.on_gpus(["3"]).num_blocks


def test_gpus_get_flash_and_a_pool_from_the_fullest_one(host, installed):
    installed["flash-attn"] = "2.8.3.post1"
    host(gpus=[GPU, GPU, GPU._replace(free_bytes=10 * GIB)])
    config = plan(SMOLLM2, workers=2, gpu_memory_utilization=0.75)
    assert (config.device, config.backend, config.layout.block_size) == ("cuda", "flash", 256)
    assert 2 * GIB < config.num_blocks * config.layout.block_bytes < (10 - 4 - 2) * GIB
    assert says(config, "1 of 3 GPUs stay idle") and says(config, "experimental")
    with pytest.raises(StartError, match="does not fit in GPU memory"):
        plan(SMOLLM2, gpu_memory_utilization=0.4)


@pytest.mark.parametrize(
    ("flash", "dtype", "cause"),
    [(None, "auto", "not installed"), ("4.0.0b3", "auto", "4.0.0b3 is installed"), ("2.8.3", "float32", "--dtype")],
)
def test_where_flash_attn_does_not_fit_cuda_uses_the_triton_kernels(host, installed, flash, dtype, cause):
    installed["flash-attn"] = flash
    host(gpus=[GPU])
    config = plan(SMOLLM2, dtype=dtype)
    assert (config.device, config.backend, config.layout.block_size) == ("cuda", "triton", 16)
    with pytest.raises(StartError, match=f"flash cannot be used: .*{cause}"):
        plan(SMOLLM2, dtype=dtype, attention_backend="flash")


@pytest.mark.parametrize(
    ("gpu", "triton", "options", "cause"),
    [
        (GPU, None, {}, "Triton is not installed"),
        (GPU._replace(generation=7), "3.7.1", {}, "Ampere"),
        (GPU, "3.7.1", {"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8"),
    ],
)
def test_where_no_kernel_fits_cuda_uses_the_reference_and_says_why(host, installed, gpu, triton, options, cause):
    installed |= {"triton": triton, "flash-attn": "2.8.3"}
    host(gpus=[gpu])
    config = plan(SMOLLM2, **options)
    assert (config.device, config.backend) == ("cuda", "reference") and says(config, cause)
    for backend in ("triton", "flash"):
        with pytest.raises(StartError, match=f"{backend} cannot be used: .*{cause}"):
            plan(SMOLLM2, attention_backend=backend, **options)


def test_graphs_do_not_change_the_fingerprint_and_ranks_say_that_they_have_none(host, installed):
    host(gpus=[GPU] * 3)
    graphs, eager, ranks = plan(SMOLLM2), plan(SMOLLM2, enforce_eager=True), plan(SMOLLM2, workers=3, decode_tp=3)
    assert (graphs.enforce_eager, eager.enforce_eager, graphs.fingerprint) == (False, True, eager.fingerprint)
    assert says(ranks, "without CUDA graphs") and not says(graphs, "without CUDA graphs")


def test_int8_kv_nearly_doubles_the_tokens_in_a_pool():
    plain, quantized = plan(SMOLLM2), plan(SMOLLM2, kv_cache_dtype="int8")
    assert (plain.layout.token_bytes, quantized.layout.token_bytes) == (30 * 3 * 2 * 128, 30 * 3 * 2 * 68)
    assert quantized.num_blocks / plain.num_blocks == pytest.approx(128 / 68, rel=1e-3)


def test_gpus_that_the_cpu_leaves_idle_are_reported(host):
    host(gpus=[GPU])
    for config in (plan(SMOLLM2, workers=6, prefill_tp=3), plan(SMOLLM2, workers=9), plan(SMOLLM2, device="cpu")):
        assert config.device == "cpu" and says(config, "idle")
    with pytest.raises(StartError, match="does not fit in GPU memory"):
        plan(SMOLLM2, workers=9, device="cuda")


@pytest.mark.parametrize(("shares_memory", "copies"), [(True, 1), (False, 3)])
def test_workers_share_one_gpu_and_split_what_their_measured_steps_leave(host, shares_memory, copies):
    host(gpus=[GPU._replace(shares_memory=shares_memory)])

    def planned(step_bytes):
        options = EngineOptions(SMOLLM2, gpu_memory_utilization=1)
        config = plan_engine(options, 3, measure=lambda config, *_: [config.weight_bytes + step_bytes])
        assert (config.device, config.ranks_per_gpu, config.share_weights) == ("cuda", 3, shares_memory)
        assert says(config, "3 workers share a GPU") and not says(config, "idle")
        return config.num_blocks * config.layout.block_bytes, config.weight_bytes

    (pool, weights), (smaller_pool, _) = planned(0), planned(GIB)
    assert (GPU.free_bytes - copies * weights) / 3 - pool == pytest.approx(7 / 8 * GIB, rel=0.001)
    assert pool - smaller_pool == pytest.approx(1.1 * GIB, rel=0.001)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_blocks": 0}, "--num-blocks must be"),
        ({"token_budget": -1}, "--token-budget must be"),
        ({"max_model_len": 2049}, "more than the 2,048 tokens"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"dtype": "int8"}, "--dtype must be one of"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype must be one of auto, int8"),
        ({"device": "cuda"}, "torch finds 0"),
        ({"attention_backend": "flash"}, "does not run on the device cpu"),
        ({"revision": "v2"}, "is a folder"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, words):
    with pytest.raises(StartError, match=words):
        plan(tiny_checkpoint(), **options)


def test_a_memory_limit_shrinks_the_pool_or_is_refused_with_what_would_fit():
    config = plan(SMOLLM2, workers=2, memory="1GiB")
    assert config.num_blocks * config.layout.block_bytes == pytest.approx((1024 - 257 - 2 * 198) * MIB / 2, rel=0.01)
    with pytest.raises(StartError, match=r"does not fit in --memory 400.0 MiB: .* --quantization int8 would make it"):
        plan(SMOLLM2, memory="400MiB")
    with pytest.raises(StartError, match=r"--num-blocks 3000 takes"):
        plan(SMOLLM2, memory="1GiB", num_blocks=3000)


def test_an_instruction_set_holds_back_a_host_that_has_more(monkeypatch):
    def arithmetic(has, **options):
        features = next(each.features for each in kernels_host.quantized_variants() if each.name == has)
        monkeypatch.setattr(kernels_host, "host_features", lambda: frozenset(features))
        return plan(tiny_checkpoint(), **options).arithmetic.split("/")[1]

    assert [each.name for each in kernels_host.quantized_variants()] == list(get_args(InstructionSet))
    assert arithmetic("avx512-vnni", quantization="int8") == "avx512-vnni"
    assert arithmetic("avx512-vnni", quantization="int8", instruction_set="avx2") == "avx2"
    assert arithmetic("avx512-bf16", instruction_set="avx512-bf16") == "avx512"  # The model is in float32.
    with pytest.raises(StartError, match="lacks --instruction-set avx512; it has avx2, generic"):
        arithmetic("avx2", instruction_set="avx512")


@pytest.mark.parametrize(("vendor", "default"), [(["sse4a"], "avx512-bf16"), ([], "avx512")], ids=["AMD", "Intel"])
def test_only_amd_takes_bfloat16_products_unless_they_are_asked_for(vendor, default, monkeypatch):
    def arithmetic(**options):
        return plan(tiny_checkpoint(dtype="bfloat16"), **options).arithmetic.split("/")[1]

    features = frozenset([*kernels_host.quantized_variants()[0].features, *vendor])
    monkeypatch.setattr(kernels_host, "host_features", lambda: features)
    assert (arithmetic(), arithmetic(quantization="int8")) == (default, f"{default}-vnni")
    assert arithmetic(instruction_set="avx512-bf16") == "avx512-bf16"


@pytest.mark.parametrize(
    ("is_apple", "defaults"), [(False, ("neon-bf16", "neon-bf16-i8mm")), (True, ("neon", "neon-dot"))]
)
def test_apple_takes_bfloat16_products_and_i8mm_only_if_they_are_asked_for(is_apple, defaults, monkeypatch):
    def arithmetic(**options):
        return plan(tiny_checkpoint(dtype="bfloat16"), **options).arithmetic.split("/")[1]

    monkeypatch.setattr(kernels_host, "host_features", lambda: frozenset(["neon", "dotprod", "i8mm", "bf16"]))
    monkeypatch.setattr(kernels_host, "has_apple_cores", lambda: is_apple)
    assert (arithmetic(), arithmetic(quantization="int8")) == defaults
    assert arithmetic(quantization="int8", instruction_set="neon-bf16-i8mm") == "neon-bf16-i8mm"


def test_a_warm_plan_for_a_gpu_imports_neither_torch_nor_triton():
    folder = str(tiny_checkpoint("mixtral"))
    plan_engine(EngineOptions(folder))
    script = f"""
import sys
from llm_engine.config import EngineOptions
from llm_engine.planning import compute, machine
from llm_engine.planning.plan import plan_engine
machine.find_gpus = lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)]
compute._installed = {{"triton": "3.0"}}.get
assert plan_engine(EngineOptions({folder!r}, device="cuda")).backend == "triton"
assert not {{"torch", "triton"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
