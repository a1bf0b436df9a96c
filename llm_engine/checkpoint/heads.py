"""Refuse a checkpoint that was made neither to generate nor to embed.

With tied embeddings such a checkpoint has every tensor that generating needs, so nothing else would stop it.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llm_engine.spec.errors import StartError

_GENERATING_CLASS = re.compile("CausalLM|LMHead|DoubleHeads|MultimodalLM|Generation|TextToText|ForPreTraining")
_TASK_CLASS = re.compile("For[A-Z]|Reward|Classifier")  # as in LlamaForSequenceClassification
_TASK_TENSOR = re.compile(r"(score|classifier|qa_outputs)\.")


def check_generates(name: str, folder: Path, settings: dict[str, Any], tensors: Collection[str] = ()) -> None:
    """Raise `StartError` if a checkpoint that does not pool has another head than a language model's.

    The class in config.json decides. Where it is absent or names no head, the other files do.
    """
    classes = str(settings.get("architectures"))
    if _GENERATING_CLASS.search(classes):
        return
    if task_class := next(filter(_TASK_CLASS.search, re.findall(r"\w+", classes)), None):
        raise other_task_error(name, task_class)
    if task_tensor := next(filter(_TASK_TENSOR.match, tensors), None):
        raise other_task_error(name, f"its tensor {task_tensor}")
    if (folder / "modules.json").exists():
        raise other_task_error(name, "a modules.json without Pooling")


def other_task_error(name: str, evidence: str) -> StartError:
    return StartError(
        f"{name} is a classifier or was made for another task, as {evidence:.200} shows; "
        "use a model made for generation or for embeddings"
    )
