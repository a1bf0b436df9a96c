"""Check that the headers of a GGUF model agree with each other, and gather what they say."""

from pathlib import Path

from llm_engine.checkpoint.gguf.architectures import find_architecture
from llm_engine.checkpoint.gguf.header import Header, read_header
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.model import GGUFModel
from llm_engine.checkpoint.gguf.tensors import FileTensors
from llm_engine.checkpoint.gguf.tokenizer import end_token_ids
from llm_engine.checkpoint.heads import other_task_error
from llm_engine.spec.errors import StartError

_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by the pooling_type of an embedding model
_RANKING = 4  # the pooling_type of a reranker or a classifier
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}


def describe_files(files: list[Path]) -> GGUFModel:
    """Describe the model in these files, or raise `StartError` if it is damaged or cannot be run."""
    return describe_headers(str(files[0]), [read_header(path, str(path)) for path in files])


def describe_headers(name: str, headers: list[Header]) -> GGUFModel:
    """Describe a model from the header of each of its parts. No weights are needed."""
    metadata = Metadata(name, headers[0].metadata)
    _check_parts(name, headers)
    architecture, hparams = find_architecture(metadata)
    stored = FileTensors(metadata, [header.tensors for header in headers])
    pooling_type = hparams.get("pooling_type", int, 0)
    if pooling_type == _RANKING or any(tensor.startswith("cls.") for tensor in stored.names):
        raise other_task_error(name, "its header")
    if pooling_type not in _POOLING_MODES and hparams.get("classifier.output_labels", list[str], None):
        raise other_task_error(name, "its list of labels")

    vocab_size = stored.find("token_embd.weight").shape[0]
    draft = architecture.draft(hparams, vocab_size, stored.names)
    settings, tensors = draft.settings, stored.locate(draft)
    generation = {name: metadata.get(f"general.sampling.{key}", int | float, None) for key, name in _SAMPLING.items()}
    generation["eos_token_id"] = end_token_ids(metadata, vocab_size)
    generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens", list[int], None)
    if mode := _POOLING_MODES.get(pooling_type):
        settings |= {"pooling_mode": mode}
    return GGUFModel(settings, generation, tensors)


def _check_parts(name: str, headers: list[Header]) -> None:
    total = sum(len(header.tensors) for header in headers)
    for index, header in enumerate(headers):
        split = Metadata(name, header.metadata).under("split")
        number = split.get("no", int, 0)
        count = split.get("count", int, 0) or 1
        if (number, count) != (index, len(headers)):
            raise StartError(
                f"{name} is split, and the file named as part {index + 1} of {len(headers)} says that it is part "
                f"{number + 1} of {count}; keep all the parts in one folder, named like model-00001-of-00002.gguf"
            )
        if (claimed := split.get("tensors.count", int, total)) != total:
            raise split.damaged(f"it claims {claimed:,} tensors, but its parts hold {total:,}")
