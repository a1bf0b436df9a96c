"""What must be done on a worker's own host. On other hosts than that of `up`, each runs as a Ray task."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import StartError

EXIT_TIMEOUT_S = 30.0
CLOCK_SLACK_S = 2.0  # the time of the boot is known only to a second
LOG_BATCH_BYTES = 4 << 20


class Pid(NamedTuple):
    number: int
    started: float  # tells the process from a later one with its number

    @classmethod
    def own(cls) -> "Pid":
        return cls(os.getpid(), _started(psutil.Process()))


class LogPosition(NamedTuple):
    inode: int
    offset: int


def prepare_host(config: EngineConfig, board: Path) -> EngineConfig:
    """Gets the model and fills the disk caches. Returns the config with the folder that the model has here."""
    from llm_engine.checkpoint.files import open_checkpoint
    from llm_engine.checkpoint.source import fetch_checkpoint
    from llm_engine.core.loader import prepare_model
    from llm_engine.frontend.tokenizer import prepare_tokenizer
    from llm_engine.kernels.host import instructions_for

    if config.backend == "cpu":
        instructions_for(config.arithmetic)  # other instructions would give other KV under the same keys
    folder = Path(config.folder)
    if not os.path.isdir(folder):
        if Path(config.model).is_absolute():
            raise StartError(f"it has no folder {folder}; copy or mount the model there, or use a hub id")
        folder = fetch_checkpoint(config.model, folder.name, lambda _: None)  # a snapshot is named for its commit
    if open_checkpoint(config.model, folder).weights_id != config.weights_id:
        raise StartError(f"its {folder} holds other weights than that of the host of `up`")
    config = replace(config, folder=str(folder))
    prepare_model(config)
    prepare_tokenizer(config)
    board.parent.mkdir(mode=0o700, exist_ok=True)
    CoreShare.create_board(board)
    return config


def clear_after(pids: Sequence[Pid], board: Path, slots: Sequence[int]) -> None:
    """Kills the ranks of a worker, and hands their cores back."""
    # Ray first asks an actor to exit, which one that is stopped or stuck cannot do.
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid.number)
            if abs(_started(process) - pid.started) < CLOCK_SLACK_S:
                process.kill()
                while _holds_memory(process) and time.monotonic() < deadline:
                    time.sleep(0.02)
    for slot in slots:
        CoreShare.clear(board, slot)


def read_logs(folder: Path, positions: Mapping[str, LogPosition]) -> dict[str, tuple[LogPosition, bytes]]:
    """What each log file has gained since its position, and the position after that."""
    news = {}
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
                    news[path.name] = LogPosition(os.fstat(file.fileno()).st_ino, file.tell()), text
    return news


def _holds_memory(process: psutil.Process) -> bool:
    return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # since boot, which unlike the time of day never jumps
