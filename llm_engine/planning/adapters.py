"""The planner checks each LoRA adapter against its model, and finds the base of an adapter that `--model` names."""

from llm_engine.checkpoint.lora.content import adaptable_linears, encode_adapter, store_adapter
from llm_engine.checkpoint.lora.peft import read_updates
from llm_engine.checkpoint.lora.source import fetch_adapter
from llm_engine.checkpoint.source import Progress
from llm_engine.spec.config import Adapter, EngineConfig
from llm_engine.spec.decoder import decoder_of
from llm_engine.spec.errors import StartError


def import_adapter(
    config: EngineConfig, name: str, source: str, progress: Progress, revision: str | None = None
) -> Adapter:
    """Check an adapter, and copy it into the disk cache. Raise StartError if it cannot be served on this model."""
    if config.decoder is None:
        raise StartError(
            f"{config.model} runs through Transformers, and that path takes no LoRA adapters; "
            f"merge {source} into it with PEFT's merge_and_unload, and serve that"
        )
    shapes: dict[str, tuple[int, ...]] = {}
    for linear in adaptable_linears(decoder_of(config)):
        for part in linear.parts:  # Several parts may be cut from one of the checkpoint's matrices.
            outputs, inputs = shapes.get(part.name, (0, 0))
            shapes[part.name] = max(outputs, part.outputs.stop), max(inputs, part.inputs.stop)
    updates = read_updates(source, fetch_adapter(source, revision, progress), config.model, shapes)
    return Adapter(name, source, store_adapter(encode_adapter(updates)), max(each.rank for each in updates.values()))
