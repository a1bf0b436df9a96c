"""Download the model, size its engine and fill the disk caches.

This runs in a process of its own, so that the memory of Transformers is given back when it is done.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from cluster.process.hangs import keep_awake
from cluster.process.rpc import CallError, ChannelClosedError, Handlers, RpcChannel
from cluster.process.service import first_of
from llm_engine.config import Adapter, EngineConfig, EngineOptions
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.errors import StartError
from router.frontend.settings import FrontendSettings

Plain = dict[str, Any]  # a record as it comes over the channel


async def resolve_model(
    options: EngineOptions,
    frontend: FrontendSettings,
    workers: int,
    others: OtherParts,
    progress: Callable[[str], None],
) -> EngineConfig:
    """Run the setup process, and return the config that all workers share. `workers` must fit in this host."""
    arguments = options, workers, others, frontend.chat_template, frontend.tool_call_parser
    return msgspec.convert(await _call(options.model, _showing(progress), "resolve", *arguments), EngineConfig)


async def resolve_revision(options: EngineOptions, progress: Callable[[str], None]) -> str | None:
    """Return the commit of a hub model, which every host must then take. For a GGUF file, this downloads it."""
    if os.path.isabs(options.model):
        return options.revision
    return await _call(options.model, _showing(progress), "revision", options.model, options.revision)


async def resolve_frontend(
    config: EngineConfig, options: EngineOptions, frontend: FrontendSettings, progress: Callable[[str], None]
) -> EngineConfig:
    """Return a config that other hosts have planned with this host's tokenizer and adapters. No weights are read."""
    arguments = config, options, frontend.chat_template, frontend.tool_call_parser
    return msgspec.convert(await _call(options.model, _showing(progress), "frontend", *arguments), EngineConfig)


async def resolve_adapter(config: EngineConfig, name: str, source: str) -> Adapter:
    """Run the setup process for a LoRA adapter, which checks it and copies it into this host's disk cache."""
    return msgspec.convert(await _call(source, {}, "adapter", config, name, source), Adapter)


async def prepare_adapter(config: EngineConfig, adapter: Adapter) -> None:
    """Pack an adapter for this host's workers."""
    await _call(adapter.name, {}, "prepare", replace(config, adapters=(adapter,)))


def _showing(progress: Callable[[str], None]) -> Handlers:
    async def show(line: str) -> None:
        progress(line)

    return {"progress": show}


async def _call(subject: str, handlers: Handlers, method: str, *arguments: object) -> Any:
    """Make one call in a new setup process, which reads `subject`. Raise StartError if it fails."""
    channel, process = await RpcChannel.spawn("cluster.model_setup", handlers)
    try:
        return await first_of(channel.call(method, *arguments), keep_awake(process.pid))
    except CallError as error:
        raise StartError(str(error)) from error
    except ChannelClosedError as error:
        status = await process.wait()
        raise StartError(f"reading {subject} crashed with status {status}; is there enough memory?") from error
    finally:
        channel.close()


def _tokenizer_files(name: str, revision: str | None, progress: Callable[[str], None]) -> Path:
    """Download no more of a hub model than holds its tokenizer."""
    from llm_engine.checkpoint.source.find import fetch_checkpoint, fetch_tokenizer

    return (fetch_checkpoint if ":" in name else fetch_tokenizer)(name, revision, progress)


def _find_here(name: str, path: str, progress: Callable[[str], None]) -> str:
    """Return the place on this host of the tokenizer that another host has at `path`."""
    from llm_engine.checkpoint.source.find import snapshot_commit

    if os.path.exists(path):
        return path
    if os.path.isabs(name):
        raise StartError(f"this host has no {path}, whose tokenizer the router needs; copy it, or give --tokenizer")
    return str(_tokenizer_files(name, snapshot_commit(Path(path)), progress))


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
        from llm_engine.planning.plan import plan_engine
        from llm_engine.text.chat_format import load_chat_formats, start_notes
        from llm_engine.text.tokenizer import prepare_tokenizer

        config = plan_engine(
            msgspec.convert(options, EngineOptions), workers, progress, measure_worker_bytes, OtherParts(*others)
        )
        # This comes first, since it is quick and may be refused.
        formats = load_chat_formats(prepare_tokenizer(config), chat_template, parser)
        prepare_model(config, progress)
        return replace(config, notes=(*config.notes, *start_notes(formats, config)))

    def revision(model: str, asked: str | None) -> str | None:
        from llm_engine.checkpoint.source.find import snapshot_commit

        with suppress(StartError):  # The workers' hosts say best what is wrong, and an adapter needs no tokenizer.
            return snapshot_commit(_tokenizer_files(model, asked, progress))
        return asked

    def frontend(plain_config: Plain, plain_options: Plain, chat_template: str | None, parser: str) -> EngineConfig:
        from llm_engine.planning.adapters import check_adapters, import_adapter
        from llm_engine.text.chat_format import load_chat_formats, start_notes
        from llm_engine.text.tokenizer import prepare_tokenizer

        config, options = msgspec.convert(plain_config, EngineConfig), msgspec.convert(plain_options, EngineOptions)
        if config.tokenizer and config.tokenizer_folder:
            config = replace(config, tokenizer_folder=_find_here(config.tokenizer, config.tokenizer_folder, progress))
        else:
            config = replace(config, folder=_find_here(config.model, config.folder, progress))
        formats = load_chat_formats(prepare_tokenizer(config), chat_template, parser)
        if config.default_adapter:
            import_adapter(config, options.model, options.model, progress, options.revision)
        adapters = tuple(import_adapter(config, *each, progress) for each in check_adapters(options, progress).items())
        return replace(config, adapters=adapters, notes=(*config.notes, *start_notes(formats, config)))

    def adapter(plain_config: Plain, name: str, source: str) -> Adapter:
        from llm_engine.planning.adapters import import_adapter

        return import_adapter(msgspec.convert(plain_config, EngineConfig), name, source, lambda _: None)

    def prepare(plain_config: Plain) -> None:
        from llm_engine.core.loader import prepare_model

        prepare_model(msgspec.convert(plain_config, EngineConfig))

    calls: list[Callable[..., object]] = [resolve, revision, frontend, adapter, prepare]
    channel = await RpcChannel.parent({call.__name__: partial(asyncio.to_thread, call) for call in calls})
    await channel.closed()


if __name__ == "__main__":
    asyncio.run(_serve())
