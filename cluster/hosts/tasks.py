"""These functions run on a worker's own host: in a thread on the host of `up`, and as Ray tasks elsewhere."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cluster.process.pids import Pid, kill_and_wait, send_signal
from cluster.runtime.actors import WAKE_SIGNAL
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.config import Adapter, EngineConfig
from llm_engine.spec.errors import StartError

LOG_BATCH_BYTES = 4 << 20


class LogPosition(NamedTuple):
    """A log file has been copied up to this point. The inode shows when the file has been rotated."""

    inode: int
    offset: int


def prepare_host(config: EngineConfig, board: Path) -> EngineConfig:
    """Fetch the model and fill the disk caches. Return the config with the folder that the model has here."""
    from llm_engine.checkpoint.files import open_checkpoint
    from llm_engine.checkpoint.source import fetch_checkpoint, fetch_tokenizer
    from llm_engine.core.loader import prepare_model
    from llm_engine.frontend.tokenizer import prepare_tokenizer
    from llm_engine.kernels.host import instructions_for

    if config.backend == "cpu":
        instructions_for(config.arithmetic)  # other instructions would give other KV under the same keys
    folder = _on_this_host(config.model, config.folder, fetch_checkpoint)
    if open_checkpoint(config.model, folder).weights_id != config.weights_id:
        raise StartError(f"its {folder} holds other weights than that of the host of `up`")
    config = replace(config, folder=str(folder))
    if draft := config.draft:
        draft_folder = _on_this_host(draft.model, draft.folder, fetch_checkpoint)
        config = replace(config, draft=replace(draft, folder=str(draft_folder)))
    if config.tokenizer and config.tokenizer_folder:
        tokenizer_folder = _on_this_host(config.tokenizer, config.tokenizer_folder, fetch_tokenizer)
        config = replace(config, tokenizer_folder=str(tokenizer_folder))
    prepare_model(config)
    prepare_tokenizer(config)
    board.parent.mkdir(mode=0o700, exist_ok=True)
    CoreShare.create_board(board)
    return config


def receive_adapter(config: EngineConfig, adapter: Adapter, content: bytes, needed_ids: Sequence[str]) -> None:
    """Put an adapter into the disk cache, and pack it. The pruning that follows spares the adapters still needed."""
    from llm_engine.checkpoint.lora.content import hold_adapter, store_adapter
    from llm_engine.core.loader import prepare_model

    store_adapter(content)
    with ExitStack() as held:
        for adapter_id in needed_ids:
            with suppress(FileNotFoundError):  # It has yet to come.
                held.enter_context(hold_adapter(adapter_id))
        prepare_model(replace(config, adapters=(adapter,)))


def _on_this_host(name: str, path: str, fetch: Callable[[str, str | None, Callable[[str], None]], Path]) -> Path:
    """Return the place here of the files that the host of `up` has at `path`."""
    from llm_engine.checkpoint.source import snapshot_commit

    if os.path.exists(path):
        return Path(path)
    if Path(name).is_absolute():
        kind = "file" if name.lower().endswith(".gguf") else "folder"
        raise StartError(f"it has no {kind} {path}; copy or mount the model there, or use a hub id")
    return fetch(name, snapshot_commit(Path(path)), lambda _: None)


def wake_ranks(pids: Sequence[Pid]) -> None:
    """Make the actors of these ranks take the calls that wait for them."""
    send_signal(pids, WAKE_SIGNAL)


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
