"""The layouts equal those of Transformers' processors, with the published settings as well as the tiny ones."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest
from PIL import Image

from llm_engine.spec.errors import RequestError
from llm_engine.vision.layout import Budget, Grid, LayoutRule, Rows, Tiles, image_layout
from tests.support.families import plan
from tests.support.vision_models import reference_processor, vision_checkpoint

RANDOM = np.random.default_rng(0)
EDGES = [(1, 1), (1, 3), (3, 1), (3, 3), (2, 400), (401, 2), (1, 5000), (3000, 1), (48, 48), (49, 47), (2500, 2000)]
SMALL_SIZES = EDGES + np.exp(RANDOM.uniform(0, 6, (40, 2))).astype(int).tolist()
ANY_SIZES = EDGES + np.exp(RANDOM.uniform(0, 11, (5000, 2))).astype(int).tolist()


def ours(vision, width, height):
    try:
        return image_layout(vision, width, height)
    except RequestError as error:
        assert "too thin" in error.message
        return None


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3"])
def test_the_text_is_what_the_processor_puts_in_the_placeholders_place(name):
    folder = vision_checkpoint(name)
    vision, processor = plan(folder).vision, reference_processor(folder)
    for size in SMALL_SIZES:
        layout = ours(vision, *size)
        try:
            inputs = processor(images=[[Image.new("RGB", size)]], text=[vision.placeholder], return_tensors="pt")
        except ValueError:
            assert layout is None, size
            continue
        token_ids = inputs["input_ids"][0].tolist()
        assert processor.tokenizer.decode(token_ids) == layout.text, size
        assert token_ids.count(vision.token_id) == layout.tokens <= vision.max_tokens
        assert layout.columns == (inputs["image_grid_thw"][0, 2] // 2 if name == "qwen3_vl" else 0)


def smolvlm_tokens(rule, image):
    from transformers.models.idefics3 import image_processing_pil_idefics3 as module

    processor = module.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, resample: (size.height, size.width)
    resized = blank(*module.get_resize_output_image_size(image, rule.longest_edge))
    height, width = processor.resize_for_vision_encoder(resized, rule.tile_edge)
    tiles = height * width // rule.tile_edge**2
    return rule.tile_tokens * (tiles + 1 if tiles > 1 else tiles)


def qwen_tokens(rule, image):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    return np.prod(smart_resize(*image.shape[1:], rule.token_edge, rule.min_pixels, rule.max_pixels)) // 32**2


def gemma4_tokens(rule, image):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    return np.prod(get_aspect_ratio_preserving_size(*image.shape[1:], 16, rule.max_tokens * 9, 3)) // 48**2


def mistral_tokens(rule, image):
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    return np.prod(get_resize_output_image_size(image, rule.longest_edge, 28, "channels_first")) // 28**2


def blank(height, width):
    """An image of any size that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


@pytest.mark.parametrize(
    ("rule", "their_tokens"),
    [
        (Tiles("x", 64, 2048, 512, True), smolvlm_tokens),
        (Tiles("x", 42, 1536, 384, True), smolvlm_tokens),
        (Tiles("x", 28, 5000, 364, True), smolvlm_tokens),
        (Grid("x", 32, 2**16, 2**22), qwen_tokens),
        (Grid("x", 32, 2**16, 2**16), qwen_tokens),
        (Budget("x", 48, 280), gemma4_tokens),
        (Budget("x", 48, 1120), gemma4_tokens),
        (Rows("x", 28, 1540), mistral_tokens),
    ],
    ids=lambda each: str(msgspec.structs.astuple(each)[1:]) if isinstance(each, LayoutRule) else each.__name__,
)
def test_images_of_any_size_take_the_processors_tokens_within_the_stated_bound(rule, their_tokens):
    vision = replace(plan(vision_checkpoint()).vision, settings={"layout": msgspec.to_builtins(rule)})
    for width, height in ANY_SIZES:
        layout = ours(vision, width, height)
        try:
            expected = their_tokens(rule, blank(height, width))
        except ValueError:
            expected = 0
        assert (layout.tokens if layout else 0) == expected <= rule.max_tokens, (width, height)
