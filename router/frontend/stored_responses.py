"""The finished responses of the Responses API are kept in one SQLite file, which every frontend opens."""

import asyncio
import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, TypeVar

from llm_engine.spec.errors import RequestError, StartError

logger = logging.getLogger("clusterctl.router")
T = TypeVar("T")
Part = Literal["response", "conversation"]

FORMAT_VERSION = 1
MAX_STORED_BYTES = 2**30
LARGEST_SHARE = 1 / 8  # of the store, for one response with its conversation
MAX_AGE_S = 30 * 86_400
ENTRY_OVERHEAD_BYTES = 512
LOCK_WAIT_S = 2.0
DEADLINE_S = 10.0
SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE entries (id TEXT PRIMARY KEY, tenant TEXT, created_at REAL, used_at REAL, size_bytes INTEGER);
CREATE INDEX by_age ON entries (created_at);
CREATE INDEX by_use ON entries (tenant, used_at);
-- The texts are a table of their own, so that noting a use does not write them again.
CREATE TABLE texts (id TEXT PRIMARY KEY, response BLOB, conversation BLOB);
CREATE TABLE tenants (tenant TEXT PRIMARY KEY, size_bytes INTEGER);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    INSERT INTO tenants VALUES (new.tenant, new.size_bytes)
    ON CONFLICT (tenant) DO UPDATE SET size_bytes = size_bytes + new.size_bytes;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    DELETE FROM texts WHERE id = old.id;
    UPDATE tenants SET size_bytes = size_bytes - old.size_bytes WHERE tenant = old.tenant;
END;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
PRAGMA journal_mode = WAL;
"""
# Above the given size, the tenant that holds the most loses its least recently used, so none pushes out the rest.
EVICT = """
DELETE FROM entries WHERE id = (
    SELECT id FROM entries
    WHERE (SELECT total(size_bytes) FROM tenants) > ?
        AND tenant = (SELECT tenant FROM tenants ORDER BY size_bytes DESC LIMIT 1)
    ORDER BY used_at LIMIT 1
)
"""


def check_file(path: Path) -> None:
    """Raise StartError if the file of an earlier run cannot be used, and drop what has expired in it."""
    if not path.exists():
        return
    try:
        with closing(_connect(path)) as database, database:
            _expire(database)
    except (sqlite3.Error, OSError) as error:
        raise StartError(f"cannot use the stored responses in {path}: {error}; move the file away") from None


class StoredResponses:
    """Each tenant sees only its own responses. Both parts of one are JSON.

    The file is used on a thread and under a deadline, since a disk or the frontend that has its lock may hang.
    """

    def __init__(self, path: Path | None, max_bytes: int = MAX_STORED_BYTES) -> None:
        """Without a path, the responses are in this process's memory."""
        self._path, self._max_bytes = path, max_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stored responses")
        self._database: sqlite3.Connection | None = None

    async def put(self, tenant: str, response_id: str, response: bytes, conversation: bytes) -> bool:
        """Keep a response with its whole conversation, so that it outlives those before it. Tell if it was kept."""
        size_bytes = len(response) + len(conversation) + ENTRY_OVERHEAD_BYTES

        def insert(database: sqlite3.Connection) -> bool:
            _expire(database)
            while database.execute(EVICT, (self._max_bytes - size_bytes,)).rowcount:
                pass
            now = time.time()
            database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", (response_id, tenant, now, now, size_bytes))
            database.execute("INSERT INTO texts VALUES (?, ?, ?)", (response_id, response, conversation))
            return True

        try:
            return size_bytes <= LARGEST_SHARE * self._max_bytes and await self._run(insert)
        except RequestError:
            return False

    async def get(self, tenant: str, response_id: str, part: Part) -> bytes | None:
        """Return a part of a response, and count that as a use. Raise RequestError if the file cannot be read."""

        def select(database: sqlite3.Connection) -> bytes | None:
            query = f"SELECT {part} FROM entries JOIN texts USING (id) WHERE id = ? AND tenant = ? AND created_at > ?"
            if not (row := database.execute(query, (response_id, tenant, time.time() - MAX_AGE_S)).fetchone()):
                return None
            with suppress(sqlite3.OperationalError), database:  # A file that is locked or full can still be read.
                database.execute("UPDATE entries SET used_at = ? WHERE id = ?", (time.time(), response_id))
            return row[0]

        return await self._run(select)

    async def delete(self, tenant: str, response_id: str) -> bool:
        """Erase a response, and tell whether there was one. Raise RequestError if the file cannot be written."""

        def erase(database: sqlite3.Connection) -> bool:
            with database:
                _expire(database)
                erased = database.execute("DELETE FROM entries WHERE id = ? AND tenant = ?", (response_id, tenant))
            if erased.rowcount:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log has a copy of the text.
            return bool(erased.rowcount)

        return await self._run(erase)

    def close(self) -> None:
        """Close the file once the work that has been given is done, without waiting for that."""

        def disconnect() -> None:
            if self._database:
                self._database.close()

        self._thread.submit(disconnect)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            self._database = self._database or _connect(self._path)
            with self._database:
                return work(self._database)

        try:
            async with asyncio.timeout(DEADLINE_S):
                return await asyncio.wrap_future(self._thread.submit(transaction))
        except (sqlite3.Error, OSError) as error:  # TimeoutError is an OSError.
            logger.error("cannot use the stored responses in %s: %r", self._path, error)
            message = "the stored responses cannot be used just now; retry later, or send the whole conversation"
            raise RequestError("unavailable", message) from None


def _connect(path: Path | None) -> sqlite3.Connection:
    if path and not path.exists():
        _create(path)
    database = sqlite3.connect(path or ":memory:", timeout=LOCK_WAIT_S, isolation_level="IMMEDIATE")
    try:
        if not path:
            database.executescript(SCHEMA)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version != FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"its format is version {version}, and this clusterctl reads {FORMAT_VERSION}")
        # With a write-ahead log, NORMAL spares each commit a flush. A power cut loses the last ones and harms no other.
        database.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 0")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _create(path: Path) -> None:
    """Make the file appear whole, since several frontends may try at once. Only its owner can read it, or its log."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp") as draft:
        with closing(sqlite3.connect(draft.name)) as database:
            database.executescript(SCHEMA)
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _expire(database: sqlite3.Connection) -> None:
    database.execute("DELETE FROM entries WHERE created_at <= ?", (time.time() - MAX_AGE_S,))
