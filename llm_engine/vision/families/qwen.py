"""Qwen3-VL and Qwen3.5: one tower over the whole image, whose tokens have positions of several axes."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding, Qwen3_5VisionModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding, Qwen3VLVisionModel

from llm_engine.vision.families.family import Tower
from llm_engine.vision.layout import Grid


class Qwen3VL(Tower):
    tokens = ("<|image_pad|>",)
    processor_class = Qwen2VLImageProcessorPil
    renamed = (("language_model.visual.", "visual."),)
    tower_class: Any = Qwen3VLVisionModel
    rotary_class: Any = Qwen3VLTextRotaryEmbedding

    def build(self) -> None:
        self.visual = self.tower_class(self.config.vision_config)

    def layout_rule(self, token: str) -> Grid:
        size, token_edge = self.processor.size, self.processor.patch_size * self.processor.merge_size
        return Grid(token, token_edge, size.shortest_edge, size.longest_edge)

    def settings_within(self, max_tokens: int) -> dict[str, Any]:
        rule = self.layout_rule(self.tokens[0])
        pixels = max_tokens * rule.token_edge**2
        return {"min_pixels": min(rule.min_pixels, pixels), "max_pixels": pixels} if rule.max_pixels > pixels else {}

    def max_activations(self, tokens: int) -> int:
        return tokens * self.processor.merge_size**2 * self.config.vision_config.hidden_size

    def decoder_fields(self) -> dict[str, Any]:
        rotary = self.rotary_class(self.config.text_config)
        # Transformers interleaves the frequencies of the three axes. Given each axis's number, it shows how.
        numbers = torch.arange(3)[:, None].repeat(1, len(rotary.inv_freq))
        axes = rotary.recomposition_frequencies(numbers)[: len(rotary.inv_freq)]
        deep_layers = len(getattr(self.visual, "deepstack_merger_list", ()))
        return {"rotary_axes": tuple(axes.tolist()), "deep_layers": deep_layers}

    def embed(self, image: Image) -> Tensor:
        inputs = self.preprocess(image)
        output = self.visual(inputs["pixel_values"], inputs["image_grid_thw"])
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class Qwen3_5(Qwen3VL):
    """Its tower gives nothing to the decoder's later layers."""

    tower_class = Qwen3_5VisionModel
    rotary_class = Qwen3_5TextRotaryEmbedding
