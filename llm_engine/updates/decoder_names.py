"""The names of our own decoder's weights, as Transformers has them in memory or as any of its checkpoints has them."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.safetensors.fused_experts import split_fused_experts
from llm_engine.checkpoint.safetensors.tensor_names import usual_embedding
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.config import EngineConfig
from llm_engine.layers.latent_attention.spec import expansions
from llm_engine.layers.parts import Parameter
from llm_engine.spec.errors import WeightsError
from llm_engine.updates.matching import Target, UnusedNames

_RENAMED = {".block_sparse_moe.": ".mlp.", ".router.layer.": ".router.", ".self_attn.g_proj.": ".self_attn.gate_proj."}
_MIXTRAL_EXPERT = re.compile(r"(\.experts\.\d+\.)(w[123])\.")
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class DecoderNames:
    """These `WeightNames` have no prefix, and each expert apart. A key is the `Decoder`'s name, or that and `.bias`."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        decoder, dtype = config.graph, getattr(torch, config.layout.dtype)
        self._model_type = checkpoint.settings.get("model_type")
        self._hidden_size = decoder.hidden_size
        self._prefix = re.compile(rf"^({re.escape(decoder.weight_prefix)})?(model\.|language_model\.|backbone\.)*")
        stored = {self._plain(name): header.shape for name, header in checkpoint.tensors.items()}
        whole_names = {each.name for each in decoder.weights() if isinstance(each, Parameter)}
        self.targets: dict[str, Target] = {}
        for key, shape in decoder.shapes().items():
            self.targets[self._plain(key if key in whole_names else f"{key}.weight")] = Target(key, shape, dtype)
            if (bias := self._plain(f"{key}.bias")) in stored and key != "lm_head":
                self.targets[bias] = Target(f"{key}.bias", stored[bias], dtype)
        if decoder.tied_embeddings and config.gives_logits:
            self.targets["lm_head.weight"] = self.targets["embed_tokens.weight"]
        self._expansions = {f"{name}.weight": each for name, each in expansions(decoder.operations).items()}
        self.unused = UnusedNames(stored, self.targets)

    def rename(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
        of_mixtures = (name for name in tensors if ".experts." in name or ".block_sparse_moe." in name)
        headers = {name: TensorHeader("", tuple(tensors[name].shape)) for name in of_mixtures}
        views = split_fused_experts(headers, self._model_type, self._hidden_size)
        fused = {view.source for view in views.values()}
        for name, tensor in tensors.items():
            if self._plain(name) in self._expansions:
                yield from self._by_head(name, tensor)
            elif name not in fused:
                yield name, self._plain(name), tensor
        for name, view in views.items():
            yield f"{name} (in {view.source})", self._plain(name), view.cut(tensors[view.source])

    def _by_head(self, name: str, tensor: Tensor) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the matrices into which latent attention cuts its `kv_b_proj`."""
        shape, views = self._expansions[self._plain(name)]
        if tensor.shape != shape:
            raise WeightsError(f"{name} has the shape {list(tensor.shape)}, but the model's has {list(shape)}")
        for key, view in views.items():
            yield name, f"{key}.weight", view.cut(tensor)

    def _plain(self, name: str) -> str:
        name = usual_embedding(self._prefix.sub("", name))
        for published, in_memory in _RENAMED.items():
            name = name.replace(published, in_memory)
        return _MIXTRAL_EXPERT.sub(lambda match: f"{match[1]}{_MIXTRAL_PROJECTIONS[match[2]]}.", name)
