"""The planner checks each LoRA adapter against its model, and finds the base of an adapter that `--model` names."""

from dataclasses import replace

from llm_engine.checkpoint.lora.content import encode_adapter, store_adapter
from llm_engine.checkpoint.lora.peft import check_adapter, read_updates
from llm_engine.checkpoint.lora.source import fetch_adapter
from llm_engine.checkpoint.lora.targets import Targets
from llm_engine.checkpoint.source.find import Progress, has_vocabulary
from llm_engine.config import Adapter, EngineConfig, EngineOptions
from llm_engine.spec.adapters import parse_adapters
from llm_engine.spec.errors import StartError


def check_adapters(options: EngineOptions, progress: Progress) -> dict[str, str]:
    """Refuse what is wrong with `--lora` whatever the model, before that is downloaded. Return the paths by name."""
    sources = parse_adapters(options.lora, [options.model])
    for source in sources.values():
        check_adapter(source, fetch_adapter(source, None, progress))
    return sources


def base_options(options: EngineOptions, progress: Progress) -> EngineOptions:
    """Return the options for the base model of the adapter that `options.model` names."""
    folder = fetch_adapter(options.model, options.revision, progress)
    config = check_adapter(options.model, folder)
    if not (base := config.base_model_name_or_path):
        raise StartError(f"{options.model} is an adapter that does not name its base model; {name_base(options)}")
    # A relative path is from wherever the training ran, which is likely to be above the adapter.
    local = next((parent / base for parent in folder.parents if (parent / base / "config.json").is_file()), None)
    # Training often changes the chat template, and then saves it with the adapter.
    own = str(folder) if options.revision else options.model
    tokenizer = options.tokenizer or (own if has_vocabulary(folder) else None)
    if local:
        return replace(options, model=str(local.resolve()), revision=None, tokenizer=tokenizer)
    return replace(options, model=base, revision=config.revision, tokenizer=tokenizer)


def name_base(options: EngineOptions) -> str:
    """Return the remedy for an adapter whose base cannot be used."""
    return f"to choose its base, give --model BASE --lora NAME={options.model}"


def takes_no_adapters(model: str, source: str) -> StartError:
    """Return the refusal of an adapter for a model that our own decoders do not cover."""
    return StartError(
        f"{model} runs through Transformers, and that path takes no LoRA adapters; "
        f"merge {source} into it with PEFT's merge_and_unload, and serve that"
    )


def import_adapter(
    config: EngineConfig, name: str, source: str, progress: Progress, revision: str | None = None
) -> Adapter:
    """Check an adapter, and copy it into the disk cache. Raise StartError if it cannot be served on this model."""
    if config.decoder is None:
        raise takes_no_adapters(config.model, source)
    updates = read_updates(source, fetch_adapter(source, revision, progress), Targets(config))
    return Adapter(name, source, store_adapter(encode_adapter(updates)), max(each.rank for each in updates.values()))
