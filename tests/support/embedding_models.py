"""Tiny embedding models in the layout of Qwen3-Embedding, and sentence-transformers' answers for them."""

import json
import shutil
from functools import cache

import numpy as np

from tests.support.checkpoints import _new_folder, tiny_checkpoint

PROMPTS = {"query": "Instruct: answer the question\nQuery:", "document": ""}
TEXTS = ["why is the sky blue", "a", "Hello, WORLD! é🙂", "the light in the water and the sky " * 8]
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@cache
def embedding_checkpoint(family="qwen3", modes="lasttoken", normalize=True, include_prompt=True):
    """It has no head and no prefix, and its tokenizer ends each text with a token. Copy it before altering it."""
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny_checkpoint(family), _new_folder("embedding") / "model")
    weights = load_file(folder / "model.safetensors")
    own = {name.partition(".")[2]: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
    save_file(own, folder / "model.safetensors")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    kinds = ["Transformer", "Pooling", "Normalize"][: 2 + normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    pooling = {f"pooling_mode_{flag}": mode in modes.split() for mode, flag in _FLAGS.items()}
    write_json(folder / "modules.json", modules)
    write_json(
        folder / "1_Pooling/config.json", pooling | {"word_embedding_dimension": 64, "include_prompt": include_prompt}
    )
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": None})
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": "float32"})


def expected_vectors(folder, texts=TEXTS, **options) -> np.ndarray:
    """Each text is encoded by itself, so that no padding shifts its positions."""
    return sentence_transformer(folder).encode(texts, batch_size=1, show_progress_bar=False, **options)
