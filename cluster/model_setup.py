"""Download the model, size its engine and fill the disk caches.

This runs in a process of its own, so that the memory of Transformers is given back when it is done.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cluster.process.children import channel_to_parent, spawn_child
from cluster.process.hangs import keep_awake
from cluster.process.service import Progress, first_of
from llm_engine.config import Adapter, EngineConfig, EngineOptions
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.errors import StartError
from router.settings import ChatSettings
from worker_link.rpc import CallError, ChannelClosedError, Result, RpcCall

SETUP_NICENESS = 4  # Beside a worker's thread, it gets under a third of a core.


class ShowProgress(RpcCall[None], frozen=True):
    line: str


class SetupCall(RpcCall[Result], frozen=True):
    """The one call that a setup process answers. Each imports what it needs only there."""

    def run(self, progress: Progress) -> Result:
        raise NotImplementedError

    async def run_in_child(self, subject: str, progress: Progress = lambda _: None, yields: bool = False) -> Result:
        """Run in a new setup process, which reads `subject`. Raise StartError if that fails.

        One that `yields` has a lower priority, since workers serve beside it.
        """
        handlers = [ShowProgress.handled_by(lambda call: progress(call.line))]
        channel, process = await spawn_child("cluster.model_setup", handlers)
        if yields:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + SETUP_NICENESS)
        try:
            return await first_of(channel.call(self), keep_awake(process.pid))
        except CallError as error:
            raise StartError(str(error)) from error
        except ChannelClosedError as error:
            status = await process.wait()
            raise StartError(f"reading {subject} crashed with status {status}; is there enough memory?") from error
        finally:
            channel.close()


class ResolveModel(SetupCall[EngineConfig], frozen=True):
    """Return the config that all workers share."""

    options: EngineOptions
    chat: ChatSettings
    workers: int  # They must fit in this host.
    others: OtherParts

    def run(self, progress: Progress) -> EngineConfig:
        from llm_engine.core.gpu_memory import measure_worker_bytes
        from llm_engine.core.loader import prepare_model
        from llm_engine.planning.plan import plan_engine

        config = plan_engine(self.options, self.workers, progress, measure_worker_bytes, self.others)
        notes = _prepare_text(config, self.chat)  # This comes first, since it is quick and may be refused.
        prepare_model(config, progress)
        return replace(config, notes=notes)


class ResolveRevision(SetupCall[str | None], frozen=True):
    model: str
    revision: str | None

    def run(self, progress: Progress) -> str | None:
        from llm_engine.checkpoint.source.hub import snapshot_commit

        with suppress(StartError):  # The workers' hosts say best what is wrong, and an adapter needs no tokenizer.
            return snapshot_commit(_tokenizer_files(self.model, self.revision, progress))
        return self.revision


class ResolveFrontend(SetupCall[EngineConfig], frozen=True):
    """Return a config that other hosts have planned with this host's tokenizer and adapters. No weights are read."""

    config: EngineConfig
    options: EngineOptions
    chat: ChatSettings

    def run(self, progress: Progress) -> EngineConfig:
        from llm_engine.planning.adapters import check_adapters, import_adapter

        config, options = self.config, self.options
        if config.tokenizer and config.tokenizer_folder:
            config = replace(config, tokenizer_folder=_find_here(config.tokenizer, config.tokenizer_folder, progress))
        else:
            config = replace(config, folder=_find_here(config.model, config.folder, progress))
        notes = _prepare_text(config, self.chat)
        if config.default_adapter:
            import_adapter(config, options.model, options.model, progress, options.revision)
        adapters = tuple(import_adapter(config, *each, progress) for each in check_adapters(options, progress).items())
        return replace(config, adapters=adapters, notes=notes)


class ResolveAdapter(SetupCall[Adapter], frozen=True):
    """Check a LoRA adapter, and copy it into this host's disk cache."""

    config: EngineConfig
    name: str
    source: str

    def run(self, progress: Progress) -> Adapter:
        from llm_engine.planning.adapters import import_adapter

        return import_adapter(self.config, self.name, self.source, progress)


class PrepareAdapter(SetupCall[None], frozen=True):
    """Pack an adapter for this host's workers."""

    config: EngineConfig
    adapter: Adapter

    def run(self, progress: Progress) -> None:
        from llm_engine.core.loader import prepare_model

        prepare_model(replace(self.config, adapters=(self.adapter,)))


async def resolve_revision(options: EngineOptions, progress: Progress) -> str | None:
    """Return the commit of a hub model, which every host must then take. For a GGUF file, this downloads it."""
    if os.path.isabs(options.model):
        return options.revision
    return await ResolveRevision(options.model, options.revision).run_in_child(options.model, progress)


def _prepare_text(config: EngineConfig, chat: ChatSettings) -> tuple[str, ...]:
    """Cache the tokenizer and check the chat formats. Return the config's notes, with theirs."""
    from llm_engine.text.chat_format import load_chat_formats, start_notes
    from llm_engine.text.pairs import pair_encoder
    from llm_engine.text.tokenizer import Tokenizer, prepare_tokenizer

    formats = load_chat_formats(resolved := prepare_tokenizer(config), chat.template, chat.tool_call_parser)
    if config.task == "rerank":
        pair_encoder(config, resolved, Tokenizer(resolved.json))
    return *config.notes, *start_notes(formats, config)


def _tokenizer_files(name: str, revision: str | None, progress: Progress) -> Path:
    """Download no more of a hub model than holds its tokenizer."""
    from llm_engine.checkpoint.source.find import fetch_checkpoint, fetch_tokenizer

    return (fetch_checkpoint if ":" in name else fetch_tokenizer)(name, revision, progress)


def _find_here(name: str, path: str, progress: Progress) -> str:
    """Return the place on this host of the tokenizer that another host has at `path`."""
    from llm_engine.checkpoint.source.hub import snapshot_commit

    if os.path.exists(path):
        return path
    if os.path.isabs(name):
        raise StartError(f"this host has no {path}, whose tokenizer the router needs; copy it, or give --tokenizer")
    return str(_tokenizer_files(name, snapshot_commit(Path(path)), progress))


async def _serve() -> None:
    """Answer the supervisor's one call, in the setup process."""
    loop = asyncio.get_running_loop()

    def progress(line: str) -> None:
        loop.call_soon_threadsafe(channel.tell, ShowProgress(line))

    async def run(call: SetupCall[Result]) -> Result:
        return await asyncio.to_thread(call.run, progress)

    channel = await channel_to_parent([call_class.handled_by(run) for call_class in SetupCall.__subclasses__()])
    await channel.run()


if __name__ == "__main__":
    asyncio.run(_serve())
