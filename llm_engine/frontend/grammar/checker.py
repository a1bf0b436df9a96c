"""The checker tries each grammar in the grammar server, so that a bad one is refused before a worker sees it."""

import threading
from collections import OrderedDict

import msgspec

from llm_engine.frontend.grammar.connection import (
    Answer,
    Check,
    GrammarServer,
    encode_frame,
    read_frame,
    server_stopped,
)
from llm_engine.frontend.grammar.schema import note_relaxed
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError

QUICK_CPU_S = 0.05  # An ordinary schema takes a fraction of this.
FULL_CPU_S = 2.0
REMEMBERED_VERDICTS = 256
TOO_COMPLEX = f"the grammar is nested too deeply or takes over {FULL_CPU_S:g} s to compile; simplify it"


class GrammarChecker:
    """The checker is thread-safe, and its checks run side by side.

    There are three ways to a verdict, from the quickest to the surest. Each raises RequestError for a grammar that is
    invalid, cannot be enforced or is too slow, and the first two return False if they cannot tell.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._server = GrammarServer(config)
        self._problems: OrderedDict[str, str] = OrderedDict()  # A good grammar has an empty problem.
        self._lock = threading.Lock()

    def recall(self, grammar: str) -> bool:
        """Give the verdict on a grammar that was checked lately. This does not block."""
        with self._lock:
            if grammar not in self._problems:
                return False
            self._problems.move_to_end(grammar)
            problem = self._problems[grammar]
        if problem:
            raise RequestError("invalid_request", problem)
        return True

    def check_quickly(self, grammar: str) -> bool:
        """Give the verdict if it takes little CPU time."""
        return self.recall(grammar) or self._run(Check(grammar, QUICK_CPU_S, low_priority=False))

    def check(self, grammar: str) -> None:
        """Give the verdict, at a priority below the model's."""
        if not (self.recall(grammar) or self._run(Check(grammar, FULL_CPU_S, low_priority=True))):
            self._decide(grammar, TOO_COMPLEX)

    def close(self) -> None:
        self._server.close()

    def _run(self, check: Check) -> bool:
        """Return False if the check crashed or ran out of time."""
        try:
            with self._server.connect() as connection, connection.makefile("rb") as stream:
                connection.sendall(encode_frame(check))
                confirmed, verdict = read_frame(stream), read_frame(stream)
        except OSError:
            raise server_stopped() from None
        if not confirmed:
            raise server_stopped()
        if verdict:
            answer = msgspec.msgpack.decode(verdict, type=Answer)
            if answer.is_fallback:
                note_relaxed("a pattern, a count of properties, or the parameters of a tool that is not strict")
            self._decide(check.grammar, answer.error[1] if answer.error else "")
        return bool(verdict)

    def _decide(self, grammar: str, problem: str) -> None:
        with self._lock:
            self._problems[grammar] = problem
            if len(self._problems) > REMEMBERED_VERDICTS:
                self._problems.popitem(last=False)
        if problem:
            raise RequestError("invalid_request", problem)
