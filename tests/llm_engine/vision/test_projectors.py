"""A GGUF model takes images through the projector file beside it."""

import json
import subprocess
import sys

import numpy as np
import pytest

from clusterctl import LLM
from llm_engine.vision.gguf.files import TextHalf, ranked_projectors
from llm_engine.vision.gguf.types import open_projector, whole_settings
from tests.llm_engine.models.test_source import hub  # noqa: F401
from tests.support.families import plan
from tests.support.vision_gguf import write_projector, write_text_half
from tests.support.vision_models import (
    altered_checkpoint,
    our_embeddings,
    picture,
    reference_embeddings,
    reference_greedy,
    user_turn,
    vision_checkpoint,
)

DECODER_FIELDS = ("placeholder", "token_id", "stand_in_id", "max_tokens", "deep_layers", "rotary_axes", "bidirectional")


@pytest.mark.parametrize(
    "name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4-26b", "gemma4_unified", "mistral3"]
)
def test_a_projector_gives_what_the_checkpoint_gives(tmp_path, name):
    # No file has Gemma 4's budget, so it is that of the published processors.
    folder = altered_checkpoint(name, tmp_path / "source", {"max_soft_tokens": 280} if "gemma4" in name else None)
    write_projector(folder, tmp_path / "mmproj-F32.gguf")
    config, original = plan(write_text_half(folder, tmp_path / "model.gguf")), plan(folder).vision
    assert config.vision, config.notes
    assert all(getattr(config.vision, field) == getattr(original, field) for field in DECODER_FIELDS)
    np.testing.assert_allclose(our_embeddings(config, picture()), reference_embeddings(folder, picture()), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_gguf_model_answers_about_images_as_transformers_does(tmp_path, name):
    folder = altered_checkpoint(name, tmp_path / "source")
    chat = [user_turn("why is", picture(), " not", picture(20, 50, seed=1))]
    if name == "gemma3":  # A GGUF file states neither of these, and implies those of the published models.
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= {"query_pre_attn_scalar": 24, "layer_types": ["sliding_attention"] * 3}
        (folder / "config.json").write_text(json.dumps(config))
    write_projector(folder, tmp_path / "mmproj-F32.gguf")
    with LLM(
        str(write_text_half(folder, tmp_path / "model.gguf")), device="cpu", dtype="float32", num_blocks=200
    ) as llm:
        (reply,) = llm.chat([chat], max_tokens=6, temperature=0, ignore_eos=True, progress=False)
    assert reply.token_ids == reference_greedy(folder, chat, 6)


def test_qwen3_5s_projector_gives_its_tower_and_the_axes_of_its_partial_rotation(tmp_path):
    from llm_engine.vision.families.table import empty_tower
    from llm_engine.vision.weights import tower_id

    folder = vision_checkpoint("qwen3_5")
    original, projector = plan(folder).vision, open_projector(write_projector(folder, tmp_path / "mmproj.gguf"))
    model = whole_settings(projector, original.settings["model"]["text_config"], TextHalf("qwen35", [2, 1, 1, 0], {}))
    tower = empty_tower(model, projector.processor_settings())
    assert tower_id(tower, projector) == original.settings["tower_id"]
    assert tower.decoder_fields() == {"rotary_axes": original.rotary_axes, "deep_layers": 0}


def exchange_mlp_names(settings, tensors):
    for up in [name for name in tensors if "ffn_up" in name]:
        down = up.replace("ffn_up", "ffn_down")
        tensors[up], tensors[down] = tensors[down], tensors[up]


@pytest.mark.parametrize(("types", "edit", "error"), [("F32", exchange_mlp_names, 1e-5), ("Q8_0 F16", None, 0.03)])
def test_older_and_quantised_projectors_are_read(tmp_path, types, edit, error):
    folder = vision_checkpoint("gemma3")
    write_projector(folder, tmp_path / "mmproj-model.gguf", types, edit)
    ours = our_embeddings(plan(write_text_half(folder, tmp_path / "model.gguf")), picture())
    expected = reference_embeddings(folder, picture())
    assert np.linalg.norm(ours - expected) < error * np.linalg.norm(expected)


def test_gemma3_sees_even_if_its_vocabulary_lacks_the_image_token(tmp_path):
    folder = vision_checkpoint("gemma3")
    write_projector(folder, tmp_path / "mmproj.gguf")
    path = write_text_half(folder, tmp_path / "model.gguf")
    content = path.read_bytes().replace(b"<image_soft_token>", b"<unused_the_token>")
    spelled = [len(each).to_bytes(8, "little") + each for each in (b"<|endoftext|>", b"<pad>")]
    start, end = content.index(spelled[0]), content.index(b"<unused_the_token>")
    longer = (18 + 8).to_bytes(8, "little") + b"<unused_the_token_instead>"  # The header keeps its length.
    path.write_bytes(
        content[:start] + spelled[1] + content[start + len(spelled[0]) : end - 8] + longer + content[end + 18 :]
    )
    vision = plan(path).vision
    assert (vision.token_id, vision.placeholder, vision.settings["layout"]["token"]) == (0, "<start_of_image>", "<pad>")


def test_a_model_whose_projector_is_missing_foreign_or_damaged_serves_text(tmp_path):
    folder, projector = vision_checkpoint("gemma3"), tmp_path / "mmproj-F16.gguf"
    path = write_text_half(folder, tmp_path / "model.gguf")

    def note():
        config = plan(path)
        assert config.vision is None
        return config.notes[-1]

    assert "no mmproj file lies beside it" in note()
    write_projector(folder, projector, edit=lambda settings, _: settings.update(projector_type="llama4"))
    assert "the projector type 'llama4', which is not supported" in note()
    write_projector(folder, projector, edit=lambda _, tensors: tensors.pop("v.post_ln.bias"))
    assert "lacks the tensor vision_tower.post_layernorm.bias" in note()
    projector.write_bytes(projector.read_bytes()[:-500])
    assert "mmproj-F16.gguf" in note()
    write_projector(vision_checkpoint("mistral3"), projector)
    assert "mmproj-F16.gguf belongs to another model" in note()
    write_projector(folder, tmp_path / "mmproj-Q8_0.gguf", "Q8_0")
    assert plan(path).vision.settings["projector"] == "mmproj-Q8_0.gguf"


def test_the_projector_named_most_like_the_model_comes_first_and_then_the_most_exact():
    ranked = ["gemma-3-4b.mmproj-f16.gguf", "mmproj-gemma-3-12b-BF16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"]
    others = ["gemma-3-4b-Q4_0.gguf", "._mmproj-F16.gguf", "mmproj-F16.gguf.part"]
    assert ranked_projectors("gemma-3-4b-Q4_0.gguf", [*others, *reversed(ranked)]) == ranked


def test_what_only_images_need_is_downloaded_once(hub, tmp_path):  # noqa: F811
    folder = vision_checkpoint()
    projector = write_projector(folder, tmp_path / "projector.gguf").read_bytes()
    model = write_text_half(folder, tmp_path / "model.gguf").read_bytes()
    hub.models["gguf"] = {"F32/tiny-F32.gguf": model, "mmproj-Q8_0.gguf": b"", "mmproj-F16.gguf": projector}
    hub.models["sees"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    script = (
        "from llm_engine.checkpoint.files import open_checkpoint\n"
        "from llm_engine.checkpoint.source.find import fetch_checkpoint\n"
        "from llm_engine.config import EngineOptions\n"
        "from llm_engine.planning.download import download_vision_files\n"
        "for model in ('test/gguf:F32', 'test/sees'):\n"
        "    checkpoint = open_checkpoint(model, fetch_checkpoint(model, None, print))\n"
        "    download_vision_files(EngineOptions(model), checkpoint, print)"
    )
    subprocess.run([sys.executable, "-c", script], env=hub.environment, check=True)
    assert {"mmproj-F16.gguf", "preprocessor_config.json"} <= set(hub.downloads)
    assert "mmproj-Q8_0.gguf" not in hub.downloads
    hub.requests.clear()
    subprocess.run([sys.executable, "-c", script], env=hub.environment, check=True)
    assert not hub.requests
