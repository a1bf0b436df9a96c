"""Download the model, size its engine and fill the disk caches.

This runs in a process of its own, so that the memory of Transformers is given back when it is done.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from cluster.process.rpc import CallError, ChannelClosedError, Handlers, RpcChannel
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.config import Adapter, EngineConfig, EngineOptions
from llm_engine.spec.errors import StartError
from router.front_settings import FrontSettings


async def resolve_model(
    options: EngineOptions, front: FrontSettings, workers: int, others: OtherParts, progress: Callable[[str], None]
) -> EngineConfig:
    """Run the setup process, and return the config that all workers share. `workers` must fit in this host."""

    async def show(line: str) -> None:
        progress(line)

    arguments = options, workers, others, front.chat_template, front.tool_call_parser
    return msgspec.convert(await _call(options.model, {"progress": show}, "resolve", *arguments), EngineConfig)


async def resolve_adapter(config: EngineConfig, name: str, source: str) -> Adapter:
    """Run the setup process for a LoRA adapter, after which this host's workers can load it."""
    return msgspec.convert(await _call(source, {}, "adapter", config, name, source), Adapter)


async def _call(subject: str, handlers: Handlers, method: str, *arguments: object) -> Any:
    """Make one call in a new setup process, which reads `subject`. Raise StartError if it fails."""
    channel, process = await RpcChannel.spawn("cluster.model_setup", handlers)
    try:
        return await channel.call(method, *arguments)
    except CallError as error:
        raise StartError(str(error)) from error
    except ChannelClosedError as error:
        status = await process.wait()
        raise StartError(f"reading {subject} crashed with status {status}; is there enough memory?") from error
    finally:
        channel.close()


async def _serve() -> None:
    """Answer the supervisor's one call, in the setup process."""
    loop = asyncio.get_running_loop()

    def progress(line: str) -> None:
        loop.call_soon_threadsafe(channel.tell, "progress", line)

    def resolve(
        options: dict[str, Any], workers: int, others: list[int], chat_template: str | None, parser: str
    ) -> EngineConfig:
        from llm_engine.core.gpu_memory import measure_worker_bytes
        from llm_engine.core.loader import prepare_model
        from llm_engine.frontend.chat_format import load_chat_formats, start_notes
        from llm_engine.frontend.tokenizer import prepare_tokenizer
        from llm_engine.planning.plan import plan_engine

        config = plan_engine(
            msgspec.convert(options, EngineOptions), workers, progress, measure_worker_bytes, OtherParts(*others)
        )
        # This comes first, since it is quick and may be refused.
        formats = load_chat_formats(prepare_tokenizer(config), chat_template, parser)
        prepare_model(config, progress)
        return replace(config, notes=(*config.notes, *start_notes(formats)))

    def adapter(plain_config: dict[str, Any], name: str, source: str) -> Adapter:
        from llm_engine.core.loader import prepare_model
        from llm_engine.planning.adapters import import_adapter

        config = msgspec.convert(plain_config, EngineConfig)
        imported = import_adapter(config, name, source, lambda _: None)
        prepare_model(replace(config, adapters=(imported,)))
        return imported

    channel = await RpcChannel.parent({call.__name__: partial(asyncio.to_thread, call) for call in (resolve, adapter)})
    await channel.closed()


if __name__ == "__main__":
    asyncio.run(_serve())
