"""Keep a batch's lines in a temporary SQLite database, so that memory does not grow with the file."""

import sqlite3
from collections.abc import Generator
from pathlib import Path

from clusterctl.batch.lines import Line, read_lines
from clusterctl.batch.results import OutputWeights, Recorded, ResultFile
from clusterctl.errors import UsageError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id UNIQUE, digest, url, model, body, prefix_key, error);
    CREATE INDEX without_id ON lines (digest) WHERE custom_id IS NULL;
    CREATE TABLE pending (number INTEGER PRIMARY KEY, prefix_key);
"""


class Backlog:
    """The lines of one input file, and which of them lack a result."""

    def __init__(self, path: Path) -> None:
        """Read the whole file. Raises UsageError if it repeats an id, or holds no request at all."""
        self._path = path
        self._db = sqlite3.connect("")  # SQLite unlinks this file as it opens it, so no exit leaves it behind.
        self._db.executescript(_SCHEMA)
        self.total, has_ids, first_error = 0, False, None
        for line in read_lines(path):
            self._add(line)
            self.total += 1
            has_ids = has_ids or line.custom_id is not None
            first_error = first_error or line.error
        if not has_ids:
            raise UsageError(f"{path} holds no request in OpenAI's batch format; {first_error or 'it is empty'}")

    def close(self) -> None:
        self._db.close()

    def resume(self, results: ResultFile, weights: OutputWeights) -> tuple[int, int]:
        """Leave out the lines that have a result. Return how many these are, and how many of them failed."""
        done = failed = 0
        for result in results.resume(self._is_pending):
            number, model = self._answered(result, results.path)
            weights.add(model, result.weights_id, f"line {result.number} of {results.path}")
            self._db.execute("DELETE FROM pending WHERE number = ?", [number])
            done += 1
            failed += result.failed
        return done, failed

    def pending(self) -> Generator[Line, None, None]:
        """Yield the lines that lack a result. Those that share a prefix come one after another."""
        for key in self._db.execute("SELECT number FROM pending ORDER BY prefix_key, number"):
            yield Line(*self._db.execute("SELECT * FROM lines WHERE number = ?", key).fetchone())

    def _add(self, line: Line) -> None:
        try:
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", line)
        except sqlite3.IntegrityError:
            (first,) = self._db.execute("SELECT number FROM lines WHERE custom_id = ?", [line.custom_id]).fetchone()
            raise UsageError(
                f"lines {first} and {line.number} of {self._path} have the duplicate custom_id {line.custom_id!r}; "
                "give each line its own"
            ) from None
        self._db.execute("INSERT INTO pending VALUES (?, ?)", [line.number, line.prefix_key])

    def _is_pending(self, digest: str) -> bool:
        return bool(
            self._db.execute("SELECT 1 FROM lines JOIN pending USING (number) WHERE digest = ?", [digest]).fetchone()
        )

    def _answered(self, result: Recorded, output: Path) -> tuple[int, str]:
        """Return the number and the model of the pending line that a result answers, or raise UsageError."""
        select = "SELECT number, digest, model FROM lines JOIN pending USING (number) WHERE "
        if result.custom_id is None:
            found = self._db.execute(select + "custom_id IS NULL AND digest = ?", [result.digest]).fetchone()
        else:
            found = self._db.execute(select + "custom_id = ?", [result.custom_id]).fetchone()
        if found and result.digest in (None, found[1]):
            return found[0], found[2]
        subject = "a line without an id" if result.custom_id is None else repr(result.custom_id)
        if found:
            cause = f"answers another request than {subject} of {self._path}"
        elif self._db.execute("SELECT 1 FROM lines WHERE custom_id = ?", [result.custom_id]).fetchone():
            cause = f"is a second result for {subject}"
        else:
            cause = f"answers {subject}, which {self._path} does not hold"
        raise UsageError(
            f"{output} holds results of another input: its line {result.number} {cause}; "
            "choose another --output, or remove that line"
        )
