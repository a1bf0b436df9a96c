"""Check that the headers of a GGUF model agree with each other, and gather what they say."""

from collections.abc import Callable
from pathlib import Path
from reprlib import repr as short_repr

from llm_engine.checkpoint.gguf.architectures import expected_weights, find_architecture
from llm_engine.checkpoint.gguf.dense import Description, ModelFile, granite, ministral3, olmo2, phi3
from llm_engine.checkpoint.gguf.experts import split_stacks, with_expert_settings, with_expert_weights
from llm_engine.checkpoint.gguf.gemma4 import gemma4
from llm_engine.checkpoint.gguf.header import Header, TensorInfo, read_header
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.model import ROPE_DIVISORS, GGUFModel, StoredTensor, Tiling
from llm_engine.checkpoint.gguf.recurrent import with_recurrent_settings, with_recurrent_weights
from llm_engine.checkpoint.gguf.tokenizer import end_token_ids
from llm_engine.checkpoint.heads import other_task_error
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import GROUP

_FAMILIES: dict[str, Callable[[ModelFile], Description]] = {  # by model_type, where a file is not read as a Llama's
    "gemma4_text": gemma4,
    "granite": granite,
    "ministral3": ministral3,
    "olmo2": olmo2,
    "phi3": phi3,
}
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
    unused = {tensor: (part, info) for part, header in enumerate(headers) for tensor, info in header.tensors.items()}
    if len(unused) != sum(len(header.tensors) for header in headers):
        raise metadata.damaged("two of its parts hold the same tensor")
    pooling_type = hparams.get("pooling_type", int, 0)
    if pooling_type == _RANKING or any(tensor.startswith("cls.") for tensor in unused):
        raise other_task_error(name, "its header")
    if pooling_type not in _POOLING_MODES and hparams.get("classifier.output_labels", list[str], None):
        raise other_task_error(name, "its list of labels")

    def find(tensor: str) -> TensorInfo:
        if tensor not in unused:
            raise metadata.damaged(f"it has no tensor {tensor}")
        return unused[tensor][1]

    def take(tensor: str, shape: tuple[int, ...], interleaved: bool, tiling: Tiling | None = None) -> StoredTensor:
        info = find(tensor)
        if shape not in (info.shape, (1, *info.shape)):  # A matrix of one row is stored as a vector.
            raise metadata.damaged(f"{tensor} has the shape {list(info.shape)}, but its settings give {list(shape)}")
        if tiling and tiling.axis and tiling.size % GROUP and info.type not in FLOAT_DTYPES:
            raise metadata.unsupported(f"quantised value heads of the size {tiling.size:,}")
        if (len(shape) == 1 or tensor.endswith((".bias", ".ssm_conv1d.weight"))) and info.type not in FLOAT_DTYPES:
            raise metadata.unsupported(f"the vector {tensor} in the type {info.type}")
        return StoredTensor(unused.pop(tensor)[0], info.type, shape, info.start, info.end, interleaved, tiling)

    vocab_size = find("token_embd.weight").shape[0]
    describe_family = _FAMILIES.get(architecture.model_type, ModelFile.as_llama)
    settings, weights = describe_family(ModelFile(architecture, hparams, vocab_size, set(unused)))
    if architecture.recurrent:
        blocks = settings["num_hidden_layers"]
        settings = with_recurrent_settings(hparams, settings)
        extra_blocks = tuple(f"blk.{index}." for index in range(settings["num_hidden_layers"], blocks))
        unused = {tensor: place for tensor, place in unused.items() if not tensor.startswith(extra_blocks)}
        weights = expected_weights(architecture, settings)
    if architecture.experts:
        settings = with_expert_settings(hparams, settings, unused)
        weights = with_expert_weights(weights, settings)
    tensors = {}
    for weight in with_recurrent_weights(weights, settings) if architecture.recurrent else weights:
        stored_name = weight.stored_name + weight.suffix
        tensors[weight.name + weight.suffix] = take(stored_name, weight.shape, weight.interleaved, weight.tiling)
        if weight.name.endswith(("_proj", ".router")) and (bias := f"{weight.stored_name}.bias") in unused:
            tensors[f"{weight.name}.bias"] = take(bias, weight.shape[:-1], weight.interleaved)
    if "rope_freqs.weight" in unused:
        tensors[ROPE_DIVISORS] = take("rope_freqs.weight", (settings["head_dim"] // 2,), interleaved=False)
    if unused:
        raise metadata.unsupported(f"the tensor {short_repr(min(unused))} beside those that its settings call for")
    generation = {name: metadata.get(f"general.sampling.{key}", int | float, None) for key, name in _SAMPLING.items()}
    generation["eos_token_id"] = end_token_ids(metadata, vocab_size)
    generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens", list[int], None)
    if mode := _POOLING_MODES.get(pooling_type):
        settings |= {"pooling_mode": mode}
    return GGUFModel(settings, generation, dict(split_stacks(tensors)))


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
