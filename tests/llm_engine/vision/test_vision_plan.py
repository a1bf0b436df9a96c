import json
import subprocess
import sys
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from llm_engine.backends.cpu import host
from llm_engine.config import EngineConfig
from llm_engine.planning import images, machine
from llm_engine.planning.heterogeneous_hosts import cluster_config, worker_config
from llm_engine.planning.images import describe_images
from llm_engine.spec.errors import StartError
from llm_engine.vision.layout import image_layout
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import plan
from tests.support.vision_models import (
    altered_checkpoint,
    our_embeddings,
    picture,
    reference_embeddings,
    vision_checkpoint,
)

NORM = "model.vision_model.post_layernorm.weight"


def test_images_change_no_key_of_text_and_can_be_turned_off():
    config, text_only = plan(vision_checkpoint()), plan(vision_checkpoint(), max_images=0)
    assert (config.max_images, config.vision.max_tokens, config.notes) == (100, 40, ())
    assert (text_only.max_images, text_only.vision, text_only.notes) == (0, None, ())
    assert config.fingerprint == text_only.fingerprint
    assert msgspec.json.decode(msgspec.json.encode(config), type=EngineConfig).vision == config.vision
    with pytest.raises(StartError, match="--max-images must be a whole number"):
        plan(vision_checkpoint(), max_images=-1)


def test_the_start_says_what_the_model_takes():
    config = plan(vision_checkpoint(), max_images=3)
    config = replace(config, vision=replace(config.vision, weight_bytes=5 << 20))
    assert describe_images(config) == "up to 3 a request, of up to 40 tokens each; the tower takes 5.0 MiB in float32"


def test_on_intel_a_tower_stays_in_bfloat16_although_the_decoder_takes_float32_products(monkeypatch):
    for module in (host, images):
        monkeypatch.setattr(module, "host_features", lambda: frozenset(host.VARIANTS[0].features))
    config, held_back = (plan(vision_checkpoint(), dtype="bfloat16", instruction_set=each) for each in (None, "avx2"))
    assert config.arithmetic.startswith("cpu/avx512/")
    assert (config.vision.tower_dtype, held_back.vision.tower_dtype) == ("bfloat16", "float32")


def test_the_fingerprint_follows_the_tower_its_processor_and_the_dtype(tmp_path):
    copy = altered_checkpoint("idefics3", tmp_path / "copy")
    assert plan(copy).vision.fingerprint == plan(vision_checkpoint()).vision.fingerprint
    configs = [
        plan(copy),
        plan(copy, dtype="bfloat16"),
        plan(altered_checkpoint("idefics3", tmp_path / "resampled", {"resample": 2})),
        plan(altered_checkpoint("idefics3", tmp_path / "trained", tensors=lambda t: t | {NORM: 2 * t[NORM]})),
    ]
    assert len({each.vision.fingerprint for each in configs}) == len(configs)


def without(part):
    return lambda stored: {name: tensor for name, tensor in stored.items() if not any(each in name for each in part)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tensors": without(["vision_model", "connector"])}, "its files hold no vision tower"),
        ({"tensors": without([NORM])}, "lacks the tensor vision_model.post_layernorm.weight"),
        ({"tensors": lambda t: t | {NORM: t[NORM][:5].clone()}}, "has the shape [5], where its config gives [32]"),
        ({"image_processor": {"do_resize": False}}, "does not resize"),
        ({"image_processor": {"max_image_size": {"longest_edge": None}}}, "cannot be built"),
        ({"image_processor": {"max_image_size": "large"}}, "got `str` - at `$.max_image_size`"),
        ({"image_processor": {"image_mean": [None, 0.5, 0.5]}}, "got `null` - at `$.image_mean[0]`"),
        ({"image_processor": {"image_std": [0, 0, 0]}}, "> 0.0 - at `$.image_std[0]`"),
        ({"image_processor": {"max_image_size": {"longest_edge": 64}}}, "tiles"),
    ],
)
def test_a_tower_that_cannot_run_leaves_the_text_model_and_a_note(tmp_path, changes, cause):
    config = plan(altered_checkpoint("idefics3", tmp_path / "model", **changes))
    (note,) = config.notes
    assert (config.vision, config.max_images) == (None, 0)
    assert note.startswith("This model is served without images") and cause in note


def test_a_missing_processor_or_image_token_is_named(tmp_path):
    assert "it has no preprocessor_config.json" in plan(tiny_checkpoint("gemma3")).notes[-1]
    assert "has no token <image>" in plan(vision_checkpoint(), tokenizer=str(tiny_checkpoint())).notes[-1]


def test_a_step_keeps_room_for_an_image_that_sees_all_of_itself():
    folder = vision_checkpoint("gemma3")
    default, explicit = plan(folder), plan(folder, token_budget=20)
    assert (default.token_budget, default.max_num_seqs) == (256 + 16, 256)
    assert (explicit.token_budget, explicit.max_num_seqs) == (20, 4)
    with pytest.raises(StartError, match=r"--token-budget 16 is too small .* --max-images 0"):
        plan(folder, token_budget=16)
    assert plan(folder, token_budget=16, max_images=0).max_num_seqs == 16
    assert plan(vision_checkpoint("qwen3_vl")).token_budget == 256


def test_qwens_large_images_are_shrunk_to_half_of_the_context(tmp_path):
    def checkpoint(tokens):
        size = {"shortest_edge": 256, "longest_edge": tokens * 64}
        return altered_checkpoint("qwen3_vl", tmp_path / str(tokens), {"size": size})

    config, image = plan(checkpoint(16384), max_model_len=400), picture(300, 200)
    assert config.notes == ("An image that would take more than 200 tokens is scaled down.",)
    assert 180 < image_layout(config.vision, *image.size).tokens <= config.vision.max_tokens == 200
    np.testing.assert_allclose(our_embeddings(config, image), reference_embeddings(checkpoint(200), image), atol=2e-5)


def test_the_tower_counts_in_the_plan_and_is_left_out_if_only_the_text_model_fits(monkeypatch):
    config, text_only = plan(vision_checkpoint()), plan(vision_checkpoint(), max_images=0)
    assert config.planned_bytes - text_only.planned_bytes == config.vision.weight_bytes + config.vision.work_bytes
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: text_only.planned_bytes + (50 << 20))
    tight = plan(vision_checkpoint())
    assert tight.vision is None and "does not fit in memory" in tight.notes[-1]


def test_on_a_gpu_the_tower_takes_its_memory_from_the_pool(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 2150 << 20, 2150 << 20)])
    options = {"device": "cuda", "num_blocks": None, "gpu_memory_utilization": 1.0}
    config, text_only = (plan(vision_checkpoint(), "reference", max_images=n, **options) for n in (1, 0))
    lost_bytes = (text_only.num_blocks - config.num_blocks) * config.layout.block_bytes
    assert abs(lost_bytes - config.vision.weight_bytes - config.vision.work_bytes) <= config.layout.block_bytes


def test_hosts_share_the_names_of_embeddings_only_as_far_as_they_share_their_bits():
    own, text_only = plan(vision_checkpoint()), plan(vision_checkpoint(), max_images=0)
    other = replace(own, vision=replace(own.vision, arithmetic="another processor", fingerprint="another"))
    alike = cluster_config({"a": own, "b": own}, alike=True)
    assert alike.vision == own.vision
    for late, problem in ((other, "would encode images to other bits"), (text_only, "lacks the files or the memory")):
        with pytest.raises(StartError, match=problem):
            worker_config("c", late, alike, alike=True)

    mixed, later = (cluster_config({"a": own, "b": other}, alike=True) for _ in range(2))
    assert len({each.vision.fingerprint for each in (mixed, later, own, other)}) == 4
    assert worker_config("b", other, mixed, alike=True).vision.fingerprint == mixed.vision.fingerprint

    blind = cluster_config({"a": own, "b": text_only}, alike=True)
    assert "serves no images" in blind.notes[-1]
    assert blind.vision is worker_config("a", own, blind, alike=True).vision is None


def test_a_warm_plan_and_a_layout_need_neither_torch_nor_transformers():
    plan(vision_checkpoint())
    script = (
        "import json, sys\n"
        "from llm_engine.config import EngineOptions\n"
        "from llm_engine.planning.plan import plan_engine\n"
        "from llm_engine.vision.layout import image_layout\n"
        "vision = plan_engine(EngineOptions(sys.argv[1], device='cpu')).vision\n"
        "print(json.dumps([image_layout(vision, 9, 9).tokens, *{'torch', 'transformers'} & sys.modules.keys()]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, vision_checkpoint()])) == [40]
