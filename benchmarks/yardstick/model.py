"""Find the checkpoint that is measured, and read its sizes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import hf_hub_download

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@dataclass(frozen=True)
class Model:
    """A model is a checkpoint of Llama's shape, whose MLPs may all be mixtures of experts."""

    name: str
    folder: Path
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    experts: int  # 0 in a dense model
    active_mlps: int  # of one layer, for one token

    @classmethod
    def fetch(cls, model: str) -> Self:
        """Open a folder, or download a model whose weights are one file from the hub."""
        folder = Path(model)
        if not folder.is_dir():
            for file in FILES:
                folder = Path(hf_hub_download(model, file)).parent
        config = json.loads((folder / "config.json").read_text())
        heads = config["num_attention_heads"]
        return cls(
            name=Path(model).resolve().name,
            folder=folder.resolve(),
            layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            vocab_size=config["vocab_size"],
            experts=config.get("num_local_experts", 0),
            active_mlps=config.get("num_experts_per_tok", 1),
        )

    @property
    def kv_values_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim

    @property
    def layer_shapes(self) -> list[tuple[int, int]]:
        """Return [out, in] of the qkv, output, gate-and-up and down matrices that a token takes in every layer."""
        hidden, inner = self.hidden_size, self.intermediate_size
        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim
        mlps = [(2 * inner, hidden), (hidden, inner)] * self.active_mlps
        return [(qkv, hidden), (hidden, self.heads * self.head_dim), *mlps] * self.layers

    def prefill_operations(self, tokens: int) -> float:
        """Count the multiplications and additions of a prompt in the layers' matrices and in attention."""
        layer_weights = sum(outputs * inputs for outputs, inputs in self.layer_shapes)
        attention_operations_per_pair = self.layers * self.heads * self.head_dim * 4
        return 2 * tokens * layer_weights + attention_operations_per_pair * tokens**2 / 2
