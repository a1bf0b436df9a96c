"""SmolVLM and Idefics3, which differ only in name: SigLIP on each tile, and a projection of groups of patches."""

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from llm_engine.vision.families.family import CannotSee, Tower
from llm_engine.vision.layout import Tiles
from llm_engine.vision.threads import spread

_TILES_AT_ONCE = 4  # This bounds the memory. Further threads share the work within those tiles.


class SmolVLM(Tower):
    tokens = ("<image>",)
    processor_class = Idefics3ImageProcessorPil

    def build(self) -> None:
        self.vision_model = Idefics3VisionTransformer(self.config.vision_config)
        self.connector = Idefics3Connector(self.config)

    def layout_rule(self, token: str) -> Tiles:
        if not (longest_edge := self.processor.size.longest_edge):
            raise CannotSee("its image processor has no longest_edge")
        tile_edge = self.processor.max_image_size["longest_edge"]
        if int(tile_edge) != self.config.vision_config.image_size:
            raise CannotSee("its image processor cuts tiles of another size than its vision tower takes")
        token_edge = self.config.vision_config.patch_size * self.config.scale_factor
        return Tiles(token, token_edge, longest_edge, tile_edge, bool(self.processor.do_image_splitting))

    def max_activations(self, tokens: int) -> int:
        return _TILES_AT_ONCE * self.vision_model.embeddings.position_embedding.weight.numel()

    def embed(self, image: Image) -> Tensor:
        tiles = self.preprocess(image)["pixel_values"][0].split(1)
        return torch.cat(spread(self._embed_tile, tiles, 1 if tiles[0].is_cuda else _TILES_AT_ONCE))

    def _embed_tile(self, pixels: Tensor) -> Tensor:
        return self.connector(self.vision_model(pixels).last_hidden_state)[0]
