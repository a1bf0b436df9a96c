"""Mistral Small 3 and its kin: Pixtral's tower over the whole image, and a projection of groups of patches."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

from llm_engine.vision.families.family import CannotSee, Tower
from llm_engine.vision.layout import Rows


class Mistral3(Tower):
    tokens = ("[IMG]",)
    processor_class = PixtralImageProcessorPil

    @property
    def token_edge(self) -> int:
        return self.config.vision_config.patch_size * self.config.spatial_merge_size

    def required_settings(self) -> dict[str, Any]:
        return {"patch_size": self.token_edge}

    def build(self) -> None:
        if self.config.vision_feature_layer != -1:
            raise CannotSee("its vision_feature_layer is not the last")
        self.vision_tower = PixtralVisionModel(self.config.vision_config)
        self.multi_modal_projector = Mistral3MultiModalProjector(self.config)

    def layout_rule(self, token: str) -> Rows:
        if not (longest_edge := self.processor.size.longest_edge):
            raise CannotSee("its image processor has no longest_edge")
        return Rows(token, self.token_edge, longest_edge)

    def max_activations(self, tokens: int) -> int:
        return tokens * self.config.spatial_merge_size**2 * self.config.vision_config.hidden_size

    def embed(self, image: Image) -> Tensor:
        # The tower's own forward would make a mask for every pair of patches, which one image does not need.
        tower, pixels = self.vision_tower, self.preprocess(image)["pixel_values"]
        grid = tower.patch_conv(pixels)  # [1, hidden_size, rows, columns]
        hidden = tower.ln_pre(grid.flatten(2).mT)
        positions = torch.cartesian_prod(*(torch.arange(size, device=grid.device) for size in grid.shape[2:]))
        hidden = tower.transformer(hidden, position_embeddings=tower.rotary_emb(hidden, positions)).last_hidden_state
        return self.multi_modal_projector(hidden[0], [pixels.shape[2:]])
