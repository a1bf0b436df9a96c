"""Refuse a checkpoint that was made neither to generate, to embed nor to rerank.

With tied embeddings such a checkpoint has every tensor that generating needs, so nothing else would stop it.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.encoders import is_encoder
from llm_engine.spec.errors import StartError

SCORE_TENSOR = "score.weight"  # the head of a decoder that classifies

_GENERATING_CLASS = re.compile("CausalLM|LMHead|DoubleHeads|MultimodalLM|Generation|TextToText|ForPreTraining")
_PRETRAINING_CLASS = re.compile("ForMaskedLM|ForPreTraining")
_TASK_CLASS = re.compile("For[A-Z]|Reward|Classifier")  # as in LlamaForSequenceClassification
_TASK_TENSOR = re.compile(r"(score|classifier|qa_outputs)\.")


def check_has_no_task(name: str, folder: Path, settings: dict[str, Any], tensors: Collection[str] = ()) -> None:
    """Raise `StartError` if a checkpoint has another head than a language model's.

    The class in config.json decides. Where it is absent or names no head, the other files do.
    """
    classes = str(settings.get("architectures"))
    has_modules = (folder / "modules.json").exists()
    if is_encoder(settings):
        if _PRETRAINING_CLASS.search(classes) and not has_modules:
            return
    elif _GENERATING_CLASS.search(classes):
        return
    if task_class := next(filter(_TASK_CLASS.search, re.findall(r"\w+", classes)), None):
        raise other_task_error(name, task_class)
    if task_tensor := next(filter(_TASK_TENSOR.match, tensors), None):
        raise other_task_error(name, f"its tensor {task_tensor}")
    if has_modules:
        raise other_task_error(name, "a modules.json without Pooling")


def scores_sequences(settings: dict[str, Any]) -> bool:
    """Tell whether a config.json describes a sequence classifier with one label, as a cross-encoder is."""
    labels = settings.get("id2label")
    num_labels = settings.get("num_labels", len(labels) if isinstance(labels, dict) else None)
    return "ForSequenceClassification" in str(settings.get("architectures")) and num_labels == 1


def other_task_error(name: str, evidence: str) -> StartError:
    return StartError(
        f"{name} is a classifier or was made for another task, as {evidence:.200} shows; "
        "use a model made for generation, for embeddings or for reranking"
    )
