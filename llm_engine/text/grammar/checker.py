"""The checker has the grammar server try each grammar before a worker sees it, and check each finished answer."""

import threading
from collections import OrderedDict
from contextlib import ExitStack, closing, suppress

import msgspec

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar import connection
from llm_engine.text.grammar.build import Grammar
from llm_engine.text.grammar.connection import Check, GrammarProcess, GrammarReply, GrammarServer, Validate
from llm_engine.text.grammar.schema import note_relaxed
from llm_engine.text.result import FinishedJson

QUICK_CPU_S = 0.05  # An ordinary schema takes a fraction of this.
FULL_CPU_S = 2.0
REMEMBERED_VERDICTS = 256
TOO_COMPLEX = f"the grammar is nested too deeply or takes over {FULL_CPU_S:g} s to compile; simplify it"
TOO_SLOW = f"the answer is nested too deeply or takes over {FULL_CPU_S:g} s to check against its schema; simplify that"


class GrammarChecker:
    """A thread-safe client of the grammar server, whose checks run side by side.

    There are three ways to a verdict on a grammar, from the quickest to the surest. Each returns the grammar to use,
    which is a looser one if this is too slow to compile, or raises RequestError if there is none. The first two
    return None if they cannot tell. Verdicts are remembered for each tenant, so that none can time another's.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._server = GrammarServer(config)
        self._verdicts: OrderedDict[tuple[str, str], tuple[str, str]] = OrderedDict()  # (grammar to use, problem)
        self._idle: list[GrammarProcess] = []  # These have only checked answers, of which they keep nothing.
        self._lock = threading.Lock()

    def recall(self, grammar: str, tenant: str = "") -> str | None:
        """Return the verdict on a grammar that was checked lately. This does not block."""
        with self._lock:
            if (tenant, grammar) not in self._verdicts:
                return None
            self._verdicts.move_to_end((tenant, grammar))
            return _grammar_or_raise(*self._verdicts[tenant, grammar])

    def check_quickly(self, grammar: str, tenant: str = "") -> str | None:
        """Return the verdict if it takes little CPU time."""
        if known := self.recall(grammar, tenant):
            return known
        reply = self._ask(Check(grammar, QUICK_CPU_S, low_priority=False))
        return self._record_verdict(tenant, grammar, grammar, reply) if reply else None

    def check(self, grammar: str, tenant: str = "") -> str:
        """Return the verdict, which is reached at a priority below the model's."""
        if known := self.recall(grammar, tenant):
            return known
        tried = grammar
        while not (reply := self._ask(Check(tried, FULL_CPU_S, low_priority=True))):
            if not (looser := Grammar.decode(tried).looser()):
                reply = GrammarReply(error=("invalid_request", TOO_COMPLEX))
                break
            tried = looser.encode()
        return self._record_verdict(tenant, grammar, tried, reply)

    def validate_quickly(self, grammar: str, finished: FinishedJson) -> bool:
        """Raise RequestError for JSON that does not fit its whole schema. Return False if telling would take long."""
        return _was_validated(self._ask(Validate(grammar, QUICK_CPU_S, False, finished)))

    def validate(self, grammar: str, finished: FinishedJson) -> None:
        """Raise RequestError for JSON that does not fit its whole schema, at a priority below the model's."""
        if not _was_validated(self._ask(Validate(grammar, FULL_CPU_S, True, finished))):
            raise RequestError("grammar_failed", TOO_SLOW)

    def close(self) -> None:
        self._server.close()
        while self._idle:
            self._idle.pop().close()

    def _ask(self, question: Check) -> GrammarReply | None:
        """Return None if the question crashed its process or ran out of time. A process that stalls is replaced."""
        reusable = isinstance(question, Validate) and not question.low_priority
        for _ in range(connection.MAX_ATTEMPTS):
            with self._lock:
                idle = self._idle.pop() if reusable and self._idle else None
            with suppress(OSError), ExitStack() as unless_kept:
                process = unless_kept.enter_context(closing(idle or self._server.connect()))
                if not (body := process.ask(question)):
                    return None
                if reusable:
                    self._idle.append(process)
                    unless_kept.pop_all()
                return msgspec.msgpack.decode(body, type=GrammarReply)
        raise connection.server_stopped()

    def _record_verdict(self, tenant: str, grammar: str, tried: str, reply: GrammarReply) -> str:
        problem = reply.error[1] if reply.error else ""
        if not problem and (reply.is_fallback or tried != grammar):
            note_relaxed("a pattern, a count of properties, or a schema that is too complex")
        with self._lock:
            self._verdicts[tenant, grammar] = tried, problem
            if len(self._verdicts) > REMEMBERED_VERDICTS:
                self._verdicts.popitem(last=False)
        return _grammar_or_raise(tried, problem)


def _grammar_or_raise(grammar: str, problem: str) -> str:
    if problem:
        raise RequestError("invalid_request", problem)
    return grammar


def _was_validated(reply: GrammarReply | None) -> bool:
    if reply and reply.error:
        raise RequestError(*reply.error)
    return reply is not None
