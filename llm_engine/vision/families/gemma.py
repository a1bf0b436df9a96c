"""Gemma 3 and Gemma 4, in whose decoders the tokens of an image may see each other in both directions."""

from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from llm_engine.vision.families.family import Tower
from llm_engine.vision.layout import Budget, Square


class Gemma3(Tower):
    tokens = ("<image_soft_token>", "<pad>")  # The vocabulary of some GGUF files ends before the first.
    placeholder = "<start_of_image>"
    processor_class = Gemma3ImageProcessorPil
    renamed = (("vision_tower.vision_model.", "vision_tower."),)

    def required_settings(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def build(self) -> None:
        self.config.vision_config.vision_use_head = False  # Its output is never read.
        self.vision_tower = SiglipVisionModel(self.config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(self.config)

    def layout_rule(self, token: str) -> Square:
        token_edge = self.config.vision_config.patch_size * self.multi_modal_projector.kernel_size
        return Square(token, token_edge, self.config.mm_tokens_per_image)

    def max_activations(self, tokens: int) -> int:
        return self.vision_tower.embeddings.position_embedding.weight.numel()

    def decoder_fields(self) -> dict[str, Any]:
        return {"bidirectional": "always"}

    def embed(self, image: Image) -> Tensor:
        hidden = self.vision_tower(self.preprocess(image)["pixel_values"]).last_hidden_state
        return self.multi_modal_projector(hidden)[0]


class Gemma4(Tower):
    tokens = ("<|image|>",)
    processor_class = Gemma4ImageProcessorPil
    bidirectional = "windowed"

    def build(self) -> None:
        self.vision_tower = Gemma4VisionModel(self.config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(self.config.vision_config, self.config.text_config)

    def layout_rule(self, token: str) -> Budget:
        token_edge = self.processor.patch_size * self.processor.pooling_kernel_size
        return Budget(token, token_edge, self.processor.max_soft_tokens)

    def max_activations(self, tokens: int) -> int:
        return tokens * self.processor.pooling_kernel_size**2 * self.config.vision_config.hidden_size

    def decoder_fields(self) -> dict[str, Any]:
        text = self.config.text_config
        bidirectional = self.bidirectional if text.use_bidirectional_attention == "vision" else "never"
        return {"stand_in_id": text.pad_token_id, "bidirectional": bidirectional}

    def embed(self, image: Image) -> Tensor:
        return self.embed_vision(self.vision_tower(*self._patches(image)).last_hidden_state)

    def _patches(self, image: Image) -> tuple[Tensor, Tensor]:
        """Return [1, patches, pixels] and their [1, patches, 2] positions, without the processor's padding."""
        inputs = self.preprocess(image)
        is_real = inputs["image_position_ids"][0, :, 0] >= 0
        return inputs["pixel_values"][:, is_real], inputs["image_position_ids"][:, is_real]


class Gemma4Unified(Gemma4):
    """It has no tower to speak of: the pixels of each token are projected, and the decoder does the rest."""

    bidirectional = "always"
    renamed = (
        ("vision_embedder.", "embed_vision."),
        ("embed_vision.embedding_projection.", "embed_vision.multimodal_embedder.embedding_projection."),
    )

    def required_settings(self) -> dict[str, Any]:
        # Its own processor needs torchvision. That joins small patches into those that Gemma 4's cuts at this size.
        return {"patch_size": self.config.vision_config.model_patch_size, "pooling_kernel_size": 1}

    def build(self) -> None:
        self.embed_vision = Gemma4UnifiedVisionEmbedder(self.config.vision_config, self.config.text_config)

    def max_activations(self, tokens: int) -> int:
        return tokens * self.config.vision_config.mm_embed_dim

    def embed(self, image: Image) -> Tensor:
        return self.embed_vision(*self._patches(image), return_dict=True).pooler_output[0]
