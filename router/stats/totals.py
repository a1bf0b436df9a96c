"""Each process counts by itself, and saves its totals where the others can sum them and its successor goes on.

prometheus-client's multiprocess mode would do the same, but its counter and histogram take 25 calls and 2.9 µs of CPU
for each token, where these take 4 calls and 0.3 µs. Its buckets also lack the sums that `status` needs.
"""

import asyncio
import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from llm_engine.spec.background import BackgroundTasks
from router.stats.meters import Counters, Meters

SAVE_DELAY_S = 0.1
_decode = msgspec.msgpack.Decoder(tuple[Counters, Meters], dec_hook=lambda counter, counts: counter(counts)).decode


class TotalsBoard:
    """The last saved record of each process, in memory, for parts that share a process."""

    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}

    def write(self, name: str, record: bytes) -> None:
        self._records[name] = record

    def read(self) -> dict[str, bytes]:
        return self._records


class TotalsFolder(TotalsBoard):
    """The last saved record of each process, in a file of its own, after its checksum and its length.

    Nothing is locked, since a process may be stopped at any moment. A reader that meets half a write uses the record
    that it read before. A frontend saves whenever a request ends, so it overwrites its file: that takes 2.5 µs of
    CPU on ext4, and renaming a new file into place takes 78 µs.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._files: dict[str, int] = {}

    def write(self, name: str, record: bytes) -> None:
        super().write(name, record)
        with suppress(OSError):  # The disk is full, which the supervisor reports.
            if name not in self._files:
                self._files[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._files[name], zlib.crc32(record).to_bytes(4) + len(record).to_bytes(4) + record, 0)

    def read(self) -> dict[str, bytes]:
        with suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._files.keys():
                content = (self._folder / name).read_bytes()
                record = content[8 : 8 + int.from_bytes(content[4:8])]
                if record and zlib.crc32(record).to_bytes(4) == content[:4]:
                    self._records[name] = record
        return self._records


class Totals:
    """The counters and meters of one process, which start from those of the last process of its name."""

    def __init__(self, name: str, board: TotalsBoard, tasks: BackgroundTasks) -> None:
        self._name, self._board, self._tasks = name, board, tasks
        saved = board.read().get(name)
        self.counters, self.meters = _decode(saved) if saved else (Counters(), Meters())
        self._earlier_failures = self.counters.task_failures
        self._save_due = False
        self._summed: dict[str, bytes] = {}  # While the cluster is idle, the records stay the same.
        self._sum = Counters(), Meters()

    def save(self) -> None:
        self._save_due = False
        self.counters.task_failures = self._earlier_failures + self._tasks.failures.total()
        self._board.write(self._name, msgspec.msgpack.encode((self.counters, self.meters)))

    def save_soon(self) -> None:
        """Save within SAVE_DELAY_S. A process that is killed loses only what it has counted in that time."""
        if not self._save_due:
            self._save_due = True
            asyncio.get_running_loop().call_later(SAVE_DELAY_S, self.save)

    def whole(self) -> tuple[Counters, Meters]:
        """Return the sum over all processes. It counts only what is saved, so no later sum is lower."""
        self.save()
        if (records := self._board.read()) != self._summed:
            all_counters, all_meters = Counters(), Meters()
            for counters, meters in map(_decode, records.values()):
                all_counters += counters
                all_meters.merge(meters)
            self._summed = records.copy()
            self._sum = all_counters, all_meters
        return self._sum
