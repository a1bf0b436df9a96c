"""Read how an embedding model or a reranker pools, from the files that sentence-transformers saves beside it."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec
from msgspec import Meta, Struct

from llm_engine.checkpoint.encoders import is_encoder
from llm_engine.checkpoint.heads import other_task_error, scores_sequences
from llm_engine.checkpoint.json_files import optional_json, read_any_json
from llm_engine.spec.errors import StartError
from llm_engine.spec.pooling import DenseActivation, Pooling, PoolingMode, Projection, ScoreHead

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1)]

SETTINGS_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MODE_FLAGS: dict[str, PoolingMode] = {  # Older files set these, and the results are concatenated in this order.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TASKS: dict[ScoreHead | None, str] = {  # as which sentence-transformers loads the model
    None: "feature-extraction",
    "dense": "feature-extraction",
    "classifier": "sequence-classification",
    "logits": "text-generation",
}


class Module(Struct):
    """A module is one entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The kind is the name of a class of sentence-transformers, or the whole name of anyone else's."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _PoolingConfig(Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _DenseConfig(Struct):
    in_features: Size
    out_features: Size
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class _LogitScoreConfig(Struct):
    true_token_id: Annotated[int, Meta(ge=0)]
    false_token_id: Annotated[int, Meta(ge=0)] | None = None


class _ModelConfig(Struct):
    model_type: str | None = None
    activation_fn: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None


class _InputConfig(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: str | None = None
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


def read_modules(folder: Path) -> list[Module]:
    """Return the modules that a checkpoint lists, if it lists any."""
    path = folder / "modules.json"
    modules = _convert(path, read_any_json(path), list[Module]) if path.exists() else []
    if any(PurePosixPath(each.path).is_absolute() or ".." in PurePosixPath(each.path).parts for each in modules):
        raise StartError(f"{path} names a folder outside the checkpoint; correct it")
    return modules


def read_pooling(name: str, folder: Path, settings: dict[str, Any]) -> Pooling | None:
    """Return the pooling of an embedding model or a reranker whose config.json holds `settings`, or else None."""
    modules = [each for each in read_modules(folder) if each.kind != "Dropout"]
    kinds = [each.kind for each in modules]
    if kinds == ["Transformer", "LogitScore"] and not is_encoder(settings):
        pooling = _read_logit_score(name, folder / modules[1].path / "config.json", settings)
    elif any(kind.endswith("Pooling") for kind in kinds):
        pooling = _read_pooling_modules(name, folder, modules, settings)
    elif scores_sequences(settings) and kinds in ([], ["Transformer"]):
        # A decoder's head reads its last token. An encoder's own head gives one logit, which every token then has.
        pooling = Pooling(("lasttoken",), 1, head="classifier", pad_token_id=settings.get("pad_token_id"))
    elif is_encoder(settings):
        size = _convert(folder / "config.json", settings.get("hidden_size", settings.get("dim")), int)
        pooling = Pooling(("mean",), size, is_assumed=True)
    else:
        return None
    return _with_settings(name, folder, pooling, settings)


def _read_logit_score(name: str, path: Path, settings: dict[str, Any]) -> Pooling:
    _require(name, path)
    config = _read(path, _LogitScoreConfig)
    token_ids = tuple(each for each in (config.true_token_id, config.false_token_id) if each is not None)
    vocab_size = (settings.get("text_config") or settings).get("vocab_size")
    if isinstance(vocab_size, int) and max(token_ids) >= vocab_size:
        raise StartError(f"{path} names the token {max(token_ids):,}, which the model does not have; correct it")
    return Pooling(("lasttoken",), 1, head="logits", answer_token_ids=token_ids)


def _read_pooling_modules(name: str, folder: Path, modules: list[Module], settings: dict[str, Any]) -> Pooling:
    """Return what a Pooling module, and those after it, make of the hidden states."""
    kinds = [each.kind for each in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "LayerNorm", "Normalize"}.issuperset(kinds[2:]):
        raise StartError(
            f"{name} has the sentence-transformers modules {', '.join(kinds)}; "
            "only Transformer and Pooling, followed by any Dense, LayerNorm and Normalize, are supported"
        )
    modes, include_prompt = _read_modes(name, folder / modules[1].path / "config.json")
    hidden_size = (settings.get("text_config") or settings).get("hidden_size")
    size = len(modes) * (hidden_size if isinstance(hidden_size, int) else _stated_size(folder / modules[1].path))
    projections = []
    for module in modules[2:]:
        if module.kind == "Dense":
            projection, size = _read_dense(name, folder, module, size)
        elif module.kind == "LayerNorm":
            projection = _with_weights(name, folder, module, Projection("layer_norm"))
        else:
            projection = _NORMALIZE
        projections.append(projection)
    is_reranker = _read(folder / "config_sentence_transformers.json", _ModelConfig).model_type == "CrossEncoder"
    if is_reranker and size != 1:
        raise other_task_error(name, f"a cross-encoder with {size:,} labels")
    return Pooling(
        modes, size, tuple(projections), include_prompt=include_prompt, head="dense" if is_reranker else None
    )


def _with_settings(name: str, folder: Path, pooling: Pooling, settings: dict[str, Any]) -> Pooling:
    """Add what the other files say of the inputs, and of the result."""
    model = _read(folder / "config_sentence_transformers.json", _ModelConfig)
    inputs = _read(folder / "sentence_bert_config.json", _InputConfig)
    if inputs.transformer_task not in (None, _TASKS[pooling.head]):
        raise other_task_error(name, f"the transformer_task {inputs.transformer_task}")
    prompts = {key: text or "" for key, text in (model.prompts or {}).items()}
    if model.default_prompt_name not in (None, *prompts):
        raise StartError(f"{name} has the default_prompt_name {model.default_prompt_name!r}, but no such prompt")
    tokenizer = optional_json(folder / "tokenizer_config.json")
    stated_length = tokenizer.get("model_max_length")
    as_chat = "message" in inputs.modality_config
    if pooling.head and not inputs.modality_config:
        as_chat = bool(tokenizer.get("chat_template")) or (folder / "chat_template.jinja").exists()
    return replace(
        pooling,
        dimensions=min(pooling.dimensions, model.truncate_dim or pooling.dimensions),
        max_tokens=inputs.max_seq_length
        or (stated_length if type(stated_length) is int and 1 < stated_length < 2**31 else None),
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        include_prompt=pooling.include_prompt or as_chat,  # sentence-transformers pools the whole of a chat
        lower_case=inputs.do_lower_case,
        chat_template_kwargs=inputs.processing_kwargs.get("chat_template", {}) if as_chat else None,
        activation=_score_activation(name, model, settings) if pooling.head else "Identity",
    )


def _score_activation(name: str, model: _ModelConfig, settings: dict[str, Any]) -> DenseActivation:
    """Return what turns a reranker's logit into its score. Each era of sentence-transformers has its own place."""
    section = settings.get("sentence_transformers")
    stated = (
        model.activation_fn
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or settings.get("sbert_ce_default_activation_function")
    )
    return _activation(name, str(stated or "torch.nn.Sigmoid"))


def _activation(owner: object, class_path: str) -> DenseActivation:
    activation = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or activation not in get_args(DenseActivation):
        known = ", ".join(get_args(DenseActivation))
        raise StartError(f"{owner} has the activation {class_path!r}; only {known} are supported")
    return cast(DenseActivation, activation)


def gguf_pooling(settings: dict[str, Any]) -> Pooling | None:
    """Return the pooling that a GGUF file states. Its vectors have length 1, as llama.cpp's server gives them."""
    mode = settings.get("pooling_mode")
    return Pooling((mode,), settings["hidden_size"], (_NORMALIZE,)) if mode else None


_NORMALIZE = Projection("normalize")


def _read_modes(name: str, path: Path) -> tuple[tuple[PoolingMode, ...], bool]:
    """Return the pooling modes, and whether they take in the prompt."""
    _require(name, path)
    stated, config = optional_json(path), _read(path, _PoolingConfig)
    modes = config.pooling_mode or [mode for flag, mode in _MODE_FLAGS.items() if stated.get(flag)] or "mean"
    return (modes,) if isinstance(modes, str) else tuple(modes), config.include_prompt


def _stated_size(module_folder: Path) -> int:
    """Return the hidden size from the pooling's own config, for a family that calls it something else."""
    stated = optional_json(path := module_folder / "config.json")
    return _convert(path, stated.get("embedding_dimension") or stated.get("word_embedding_dimension"), int)


def _read_dense(name: str, folder: Path, module: Module, inputs: int) -> tuple[Projection, int]:
    """Return a dense layer that takes `inputs` values, and the number of its outputs."""
    _require(name, path := folder / module.path / "config.json")
    config = _read(path, _DenseConfig)
    activation = _activation(path, config.activation_function)
    if config.in_features != inputs:
        raise StartError(f"{path} has in_features {config.in_features:,}, but is given {inputs:,} values; correct it")
    dense = Projection("dense", activation=activation, residual=config.use_residual)
    return _with_weights(name, folder, module, dense), config.out_features


def _with_weights(name: str, folder: Path, module: Module, projection: Projection) -> Projection:
    files = [f"{module.path}/{each}" for each in DENSE_WEIGHTS]
    _require(name, folder / (file := next((each for each in files if (folder / each).exists()), files[0])))
    return replace(projection, weights_file=file, digest=sha256((folder / file).read_bytes()).hexdigest())


def _require(name: str, path: Path) -> None:
    if not path.exists():
        raise StartError(f"{name} is incomplete: {path.parent.name}/{path.name} is missing; download it again")


def _read(path: Path, kind: type[T]) -> T:
    return _convert(path, optional_json(path), kind)


def _convert(path: Path, content: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise StartError(f"{path} holds a setting that is wrong or not supported ({error}); correct it") from error
