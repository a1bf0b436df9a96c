"""Each process counts by itself, and saves its totals where the others can sum them and its successor goes on.

prometheus-client's multiprocess mode would do the same, but its counter and histogram take 25 calls and 2.9 µs of CPU
for each token, where these take 4 calls and 0.3 µs. Its buckets also lack the sums that `status` needs.
"""

import asyncio
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from llm_engine.spec.background import BackgroundTasks
from router.stats.meters import Counters, Meters
from router.stats.tenants import TenantMeters

SAVE_DELAY_S = 0.1
MAX_OPEN_FILES = 64
TENANT_MARK = "+"
"""A tenant has records of its own, named TENANT+PROCESS, so a save costs the same however many tenants there are."""
MODEL_MARK = "~"
"""A process has records for each model, whose names end with this mark and a digest of the model's name."""
_decode = msgspec.msgpack.Decoder(tuple[Counters, Meters], dec_hook=lambda counter, counts: counter(counts)).decode
_decode_tenant = msgspec.msgpack.Decoder(TenantMeters, dec_hook=lambda counter, counts: counter(counts)).decode


class TotalsBoard:
    """The last saved record of each process, in memory, for parts that share a process."""

    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}

    def write(self, name: str, record: bytes) -> None:
        self._records[name] = record

    def read(self, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        """Return the records whose names are wanted."""
        return {name: record for name, record in list(self._records.items()) if wanted(name)}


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
        self._files: dict[str, int] = {}  # The process's own file is among the first, which stay open.
        self._written: set[str] = set()

    def write(self, name: str, record: bytes) -> None:
        super().write(name, record)
        self._written.add(name)
        with suppress(OSError):  # The disk is full, which the supervisor reports.
            if name not in self._files:
                if len(self._files) >= MAX_OPEN_FILES:
                    os.close(self._files.popitem()[1])
                self._files[name] = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._files[name], zlib.crc32(record).to_bytes(4) + len(record).to_bytes(4) + record, 0)

    def read(self, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        with suppress(OSError):
            for name in set(filter(wanted, os.listdir(self._folder))) - self._written:
                content = (self._folder / name).read_bytes()
                record = content[8 : 8 + int.from_bytes(content[4:8])]
                if record and zlib.crc32(record).to_bytes(4) == content[:4]:
                    self._records[name] = record
        return super().read(wanted)


def sum_totals(board: TotalsBoard) -> tuple[Counters, Meters]:
    """Return the sum over all processes and all models."""
    return _sum(board.read(lambda name: TENANT_MARK not in name).values())


def sum_tenants(board: TotalsBoard, only: str | None = None, model: str | None = None) -> dict[str, TenantMeters]:
    """Return each tenant's sum over all processes, or that of `only` this one. It is over all models, or this one."""
    suffix = "" if model is None else _suffix(model)

    def is_wanted(name: str) -> bool:
        return TENANT_MARK in name and name.endswith(suffix) and only in (None, name.partition(TENANT_MARK)[0])

    sums: dict[str, TenantMeters] = defaultdict(TenantMeters)
    for name, record in sorted(board.read(is_wanted).items()):
        sums[name.partition(TENANT_MARK)[0]].merge(_decode_tenant(record))
    return dict(sums)


def _sum(records: Iterable[bytes]) -> tuple[Counters, Meters]:
    all_counters, all_meters = Counters(), Meters()
    for counters, meters in map(_decode, records):
        all_counters += counters
        all_meters.merge(meters)
    return all_counters, all_meters


def _suffix(model: str) -> str:
    return MODEL_MARK + sha256(model.encode()).hexdigest()[:16]


class Totals:
    """One process's counters and meters of one model, which start from those of the last process of its name."""

    def __init__(self, process: str, board: TotalsBoard, tasks: BackgroundTasks | None = None, model: str = "") -> None:
        self._suffix, self._board, self._tasks = _suffix(model), board, tasks or BackgroundTasks()
        self._name = name = process + self._suffix
        records = board.read(lambda each: each.rpartition(TENANT_MARK)[2] == name)
        saved = records.pop(name, None)
        self.has_predecessor = saved is not None
        self._tenants = {each.partition(TENANT_MARK)[0]: _decode_tenant(record) for each, record in records.items()}
        self._changed_tenants: set[str] = set()
        self.counters, self.meters = _decode(saved) if saved else (Counters(), Meters())
        self._save_due = False
        self._summed: dict[str, bytes] = {}  # While the cluster is idle, the records stay the same.
        self._sum = Counters(), Meters()

    def tenant(self, name: str) -> TenantMeters:
        """Return a tenant's meters in this process, to be changed before the next save."""
        self._changed_tenants.add(name)
        if name not in self._tenants:
            self._tenants[name] = TenantMeters()
        return self._tenants[name]

    def count_verdict(self, key_name: str | None, met: bool) -> None:
        """Count a request that has met its objectives, or missed them."""
        verdict = "met" if met else "missed"
        self.meters.verdicts[verdict] += 1
        if key_name:
            self.tenant(key_name).verdicts[verdict] += 1

    def save(self) -> None:
        self._save_due = False
        self.counters.task_failures += self._tasks.take_failures()
        self._board.write(self._name, msgspec.msgpack.encode((self.counters, self.meters)))
        while self._changed_tenants:
            tenant = self._changed_tenants.pop()
            self._board.write(tenant + TENANT_MARK + self._name, msgspec.msgpack.encode(self._tenants[tenant]))

    def save_soon(self) -> None:
        """Save within SAVE_DELAY_S. A process that is killed loses only what it has counted in that time."""
        if not self._save_due:
            self._save_due = True
            asyncio.get_running_loop().call_later(SAVE_DELAY_S, self.save)

    def whole(self) -> tuple[Counters, Meters]:
        """Return the sum over all processes. It counts only what is saved, so no later sum is lower."""
        self.save()
        records = self._board.read(lambda name: TENANT_MARK not in name and name.endswith(self._suffix))
        if records != self._summed:
            self._summed, self._sum = records, _sum(records.values())
        return self._sum


class ModelTotals:
    """One process's totals of each model, by its name. So they go on through an update."""

    def __init__(self, process: str, board: TotalsBoard, tasks: BackgroundTasks) -> None:
        self._process, self._board, self._tasks = process, board, tasks
        self._totals: dict[str, Totals] = {}

    def of(self, model: str) -> Totals:
        if model not in self._totals:
            self._totals[model] = Totals(self._process, self._board, self._tasks, model)
        return self._totals[model]

    def save(self) -> None:
        for totals in self._totals.values():
            totals.save()
