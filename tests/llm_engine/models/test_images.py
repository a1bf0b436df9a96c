"""With images, each family equals Transformers, and gives the same bits on any route."""

import io
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from llm_engine.core.engine import Engine
from llm_engine.parallel.cores import CoreShare
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams
from tests.support.families import plan
from tests.support.image_parts import data_url
from tests.support.local_cluster import LocalCluster
from tests.support.recurrent_families import scores
from tests.support.vision_models import (
    SMOLVLM,
    VISION_FAMILIES,
    picture,
    reference_inputs,
    reference_logits,
    reference_model,
    reference_prompt,
    user_turn,
    vision_checkpoint,
)

pytestmark = pytest.mark.slow
TWO_IMAGES = ("Compare ", picture(40, 28, seed=1), " with ", picture(22, 50, seed=2), " in a few words.")
# Between them they have tiles, deep layers, positions with several axes, recurrent state and both directions.
ROUTED_FAMILIES = ["qwen3_vl", "qwen3_5", "gemma3"]


def png_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return data_url(file.getvalue())


def prepare(config, *parts, **params):
    """Return the engine's request for a user's turn of strings and Pillow images, and the images' files."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url", "image_url": png_url(part)}
        for part in parts
    ]
    params = {"max_tokens": 12, "temperature": 0.0, "ignore_eos": True, "logprobs": 0} | params
    prepared = TextProcessor(config).prepare(
        Request(Chat([{"role": "user", "content": content}]), SamplingParams(**params))
    )
    return prepared.engine_request, prepared.image_files


def answers(config, prompts, threads=1):
    """Return each prompt's outputs, from one batch."""
    with closing(Engine(config, CoreShare(threads))) as engine:
        files = {digest: file for _, own in prompts for digest, file in own.items()}
        outputs = list(engine.generate([request for request, _ in prompts], image_files=files))
    return [[each for each in outputs if each.prompt == index] for index in range(len(prompts))]


def their_logprobs(folder, parts, token_ids):
    """Return Transformers' logprob of each token of a prompt and its answer, but for the first."""
    prompt_len = len(reference_prompt(folder, [user_turn(*parts)]))
    logits = reference_logits(folder, [user_turn(*parts)], token_ids[prompt_len:]).astype(np.float64)
    logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return logprobs[np.arange(len(token_ids) - 1), token_ids[1:]]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_it_equals_transformers(family, backend):
    folder = vision_checkpoint(family)
    config = plan(folder, backend)
    request, files = prepare(config, *TWO_IMAGES, prompt_logprobs=0)
    assert request.prompt_token_ids == reference_prompt(folder, [user_turn(*TWO_IMAGES)])
    [outputs] = answers(config, [(request, files)])
    tokens = [*outputs[0].prompt_logprobs, *(each.token for each in outputs)]
    expected = their_logprobs(folder, TWO_IMAGES, request.prompt_token_ids + [each.token.id for each in outputs])
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ROUTED_FAMILIES)
def test_the_bits_do_not_depend_on_the_steps_the_batch_the_threads_or_drafts(family):
    config = plan(vision_checkpoint(family), speculate="off")
    prompts = [prepare(config, *TWO_IMAGES), prepare(config, picture(seed=3), "What?"), prepare(config, "Only words")]
    alone = [[each.token for each in answers(config, [prompt])[0]] for prompt in prompts]
    predicted = [
        (replace(request, prediction_token_ids=tuple(token.id for token in tokens)), files)
        for (request, files), tokens in zip(prompts, alone, strict=True)
    ]
    budget = 3 + (config.vision.max_tokens if config.vision.bidirectional != "never" else 4)
    together = answers(replace(config, token_budget=budget, max_num_seqs=3, speculate=True), predicted, threads=2)
    assert [[each.token for each in outputs] for outputs in together] == alone


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_two_images_behind_the_same_words_never_share_kv(family):
    words = "This opening is long enough to fill a few blocks, and even a chunk, before the image. " * 2
    with LocalCluster(vision_checkpoint(family), device="cpu", dtype="float32", num_blocks=400) as cluster:
        cat, dog = (prepare(cluster.config, words, picture(seed=seed), words) for seed in (1, 2))
        assert cat[0].prompt_token_ids == dog[0].prompt_token_ids
        image = dog[0].images[0]
        cold_dog = answers(cluster.config, [dog])[0]

        about_cat = cluster.run(*cat).result()
        about_dog = cluster.run(*dog).result()
        assert 0 < about_dog.route.cached_tokens <= image.start
        assert about_dog.tokens[0] == [each.token for each in cold_dog] != about_cat.tokens[0]

        cluster.forget_on_workers()  # The stores keep the two apart too.
        for prompt, first in ((dog, about_dog), (cat, about_cat)):
            again = cluster.run(*prompt).result()
            assert (again.tokens, again.route.image_workers) == (first.tokens, [])
            assert again.route.cached_tokens > image.end


@pytest.mark.parametrize("family", ROUTED_FAMILIES)
def test_a_hand_off_a_hit_a_drain_and_a_death_change_no_bit_and_encode_nothing_again(family):
    options = {"device": "cpu", "dtype": "float32", "num_blocks": 400, "decode": 2}
    with LocalCluster(vision_checkpoint(family), **options) as cluster:
        prompt = prepare(cluster.config, *TWO_IMAGES, max_tokens=400, n=2, temperature=1.0, seed=3)
        cold = cluster.run(*prompt).result()
        assert (cold.route.disaggregated, cold.route.recomputed_tokens) == (True, 0)
        assert cold.route.image_workers == ["prefill-0"] * 2

        cluster.forget_on_workers()
        drained = cluster.run(*prompt).wait_for(5)
        cluster.call(cluster.dispatcher.drain(drained.route.decode_worker))
        assert scores(drained.result()) == scores(cold)
        assert (drained.route.recomputed_tokens, drained.route.image_workers) == (0, [])

        cluster.forget_on_workers()
        killed = cluster.run(*prompt).wait_for(5)
        cluster.kill(killed.route.decode_worker)
        assert (scores(killed.result()), killed.route.image_workers) == (scores(cold), [])
        cluster.wait_until_at_rest()


@pytest.mark.parametrize(("family", "backend"), [("qwen3_vl", "cpu"), ("gemma3", "reference")])
def test_every_rank_of_tensor_parallelism_takes_the_images(family, backend):
    folder = vision_checkpoint(family)
    options = {"device": "cpu", "dtype": "float32", "attention_backend": backend, "prefill_tp": 2, "decode_tp": 2}
    with LocalCluster(folder, num_blocks=200, **options) as cluster:
        request, files = prepare(cluster.config, *TWO_IMAGES)
        reply = cluster.run(request, files).result()
    expected = their_logprobs(folder, TWO_IMAGES, request.prompt_token_ids + reply.token_ids)[-12:]
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.full_tiles
def test_the_trained_smolvlm_describes_a_picture_as_transformers_does():
    image = Image.new("RGB", (1200, 300), "white")  # A wide picture has few tiles.
    ImageDraw.Draw(image).ellipse((150, 30, 390, 270), "red")
    ImageDraw.Draw(image).rectangle((800, 40, 1020, 260), "blue")
    parts = image, "Describe the shapes and their colours."
    config = plan(SMOLVLM)
    assert config.path == "tuned"
    [outputs] = answers(config, [prepare(config, *parts, max_tokens=24, ignore_eos=False)], threads=2)

    folder, token_ids = Path(config.folder), [each.token.id for each in outputs]
    inputs = reference_inputs(folder, [user_turn(*parts)])
    expected = reference_model(folder).generate(**inputs, max_new_tokens=24, do_sample=False)
    assert token_ids == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert "circle" in TextProcessor(config).detokenize(token_ids).lower()
