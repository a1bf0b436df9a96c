"""Download the model, size its engine and fill the disk caches.

This runs in a process of its own, so that the memory of Transformers is given back when it is done.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from cluster.process.rpc import CallError, ChannelClosedError, RpcChannel
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.config import EngineConfig, EngineOptions
from llm_engine.spec.errors import StartError
from router.front_settings import FrontSettings


async def resolve_model(
    options: EngineOptions, front: FrontSettings, workers: int, others: OtherParts, progress: Callable[[str], None]
) -> EngineConfig:
    """Run the setup process, and return the config that all workers share. `workers` must fit in this host."""

    async def show(line: str) -> None:
        progress(line)

    channel, process = await RpcChannel.spawn("cluster.model_setup", {"progress": show})
    try:
        config = await channel.call("resolve", options, workers, others, front.chat_template, front.tool_call_parser)
        return msgspec.convert(config, EngineConfig)
    except CallError as error:
        raise StartError(str(error)) from error
    except ChannelClosedError as error:
        status = await process.wait()
        raise StartError(f"reading {options.model} crashed with status {status}; is there enough memory?") from error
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

    channel = await RpcChannel.parent({"resolve": lambda *arguments: asyncio.to_thread(resolve, *arguments)})
    await channel.closed()


if __name__ == "__main__":
    asyncio.run(_serve())
