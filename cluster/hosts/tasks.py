"""Functions that run on a worker's own host: in a thread on the host of `up`, and as Ray tasks elsewhere."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import psutil

from cluster.hosts.budget import MemoryReading
from cluster.process.pids import Pid, kill_and_wait
from llm_engine.config import EngineConfig, EngineOptions, InstructionSet
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning import machine
from llm_engine.planning.host_memory import OtherParts
from llm_engine.spec.errors import StartError

LOG_BATCH_BYTES = 4 << 20


class LogPosition(NamedTuple):
    """How far a log file has been copied. The inode shows when the file has been rotated."""

    inode: int
    offset: int


def plan_host(
    options: EngineOptions,
    ranks: int,
    others: OtherParts,
    gpu_ids: Sequence[str],
    preferred_instructions: str | None,
    may_use_flash: bool,
) -> EngineConfig:
    """Fetch the model, and plan for ranks on this host's processor or on these GPUs. The process must end after it."""
    from llm_engine.backends.cpu.host import host_instruction_sets
    from llm_engine.core.gpu_memory import measure_worker_bytes
    from llm_engine.planning.plan import plan_engine

    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
    if Path(options.model).is_absolute() and not os.path.exists(options.model):
        kind = "file" if options.model.lower().endswith(".gguf") else "folder"
        raise StartError(f"it has no {kind} {options.model}; copy or mount the model there, or use a hub id")
    if preferred_instructions in host_instruction_sets():
        options = replace(options, instruction_set=cast(InstructionSet, preferred_instructions))
    plan = partial(plan_engine, workers=ranks, measure=measure_worker_bytes, others=others)
    try:
        config = plan(options)
        if config.backend == "flash" and not may_use_flash:
            config = plan(replace(options, attention_backend="triton"))
    except StartError as error:
        raise StartError(str(error)) from None  # Ray would build a subclass anew from its whole message.
    return config


def prepare_host(config: EngineConfig, adapters: Sequence[bytes], needed_ids: Sequence[str]) -> None:
    """Fill the disk caches for a config that this host has planned, given the content of the config's adapters.

    The pruning that follows spares the adapters with `needed_ids`.
    """
    from llm_engine.checkpoint.lora.content import hold_adapter, store_adapter
    from llm_engine.core.loader import prepare_model
    from llm_engine.text.tokenizer import prepare_tokenizer

    for content in adapters:
        store_adapter(content)
    with ExitStack() as held:
        for adapter_id in needed_ids:
            with suppress(FileNotFoundError):  # It has yet to come.
                held.enter_context(hold_adapter(adapter_id))
        prepare_model(config)
    prepare_tokenizer(config)


def read_memory(worker_pids: Sequence[Pid]) -> MemoryReading:
    """Measure this host's memory. The weights that workers map are in the page cache, which counts as free."""
    held_bytes = 0
    for pid in worker_pids:
        with suppress(psutil.Error):
            if process := pid.find():
                memory = process.memory_info()
                held_bytes += memory.rss - getattr(memory, "shared", 0)
    return MemoryReading(machine.total_memory_bytes(), machine.free_memory_bytes() + held_bytes)


def create_board(board: Path) -> None:
    """Make the folder of this host's logs, with the core board in it."""
    board.parent.mkdir(mode=0o700, exist_ok=True)
    CoreShare.create_board(board)


def kill_ranks(pids: Sequence[Pid], board: Path, slots: Sequence[int]) -> None:
    """Kill the ranks of a worker, and hand their cores back."""
    # Ray first asks an actor to exit, which one that is stopped or stuck cannot do.
    kill_and_wait(pids)
    for slot in slots:
        CoreShare.clear(board, slot)


def read_logs(folder: Path, positions: Mapping[str, LogPosition]) -> dict[str, tuple[LogPosition, bytes]]:
    """Return what each log file has gained since its position, with the position after that."""
    added = {}
    for path in folder.glob("*.log"):
        with suppress(FileNotFoundError):
            inode, offset = positions.get(path.name, (None, 0))
            source, rotated = path, path.with_suffix(".log.1")
            if inode != path.stat().st_ino:
                if rotated.exists() and (old := rotated.stat()).st_ino == inode and old.st_size > offset:
                    source = rotated
                else:
                    offset = 0
            with source.open("rb") as file:
                file.seek(offset)
                if text := file.read(LOG_BATCH_BYTES):
                    added[path.name] = LogPosition(os.fstat(file.fileno()).st_ino, file.tell()), text
    return added
