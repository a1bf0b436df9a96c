"""The grammar server loads the vocabulary once, and forks a process for each connection that it is handed.

llguidance needs processes of its own. It holds the GIL while it loads a vocabulary or consumes a token, it cannot be
interrupted, and a deep grammar overflows its stack. A fork can crash or be ended without harm to another request.
"""

import contextlib
import os
import random
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
import numpy as np

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.text.grammar import connection as wire
from llm_engine.text.grammar import validation
from llm_engine.text.grammar.build import Grammar
from llm_engine.text.grammar.connection import Check, DraftMasks, GrammarReply, NextMask, Start, Validate
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher

CHECKED_TOKENS = 8
CHECK_STACK_BYTES = 2 << 20  # This is less than masks are computed with, so a grammar that passes fits there.
MASK_STACK_BYTES = 8 << 20
# The masks of a request, for all its samples together, may take this much CPU time at normal priority. Beyond it they
# yield the cores to the model. That changes when they are ready, and never what they are.
BURST_CPU_S = 0.5
TOKEN_CPU_S = 0.02
LOW_PRIORITY = 10

Question = Check | Validate | Start | NextMask | DraftMasks


def main() -> None:
    """Read the engine's config from stdin, and serve the connections that arrive on the socket named in argv."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose end closes the control socket.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    compiler = GrammarCompiler(msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig))
    with contextlib.suppress(RequestError):  # Each fork meets the error again, and answers with it.
        _ = compiler.tokenizer
    control = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if (pid := os.fork()) == 0:
                control.close()
                _run_fork(compiler, connection)
            with contextlib.suppress(ConnectionError):
                connection.sendall(pid.to_bytes(wire.PID_BYTES))


def _run_fork(compiler: GrammarCompiler, connection: socket.socket) -> NoReturn:
    """Serve on a thread, and exit as soon as the other end hangs up, even in the middle of a mask."""
    try:
        threading.stack_size(MASK_STACK_BYTES)
        threading.Thread(target=_serve, args=(compiler, connection)).start()
        hang_up = select.poll()
        hang_up.register(connection, select.POLLHUP)
        hang_up.poll()
    finally:
        os._exit(0)


def _serve(compiler: GrammarCompiler, connection: socket.socket) -> NoReturn:
    try:
        frames = iter(Connection(os.dup(connection.fileno())).recv_bytes, None)
        for reply in replies(compiler, map(msgspec.msgpack.Decoder(Question).decode, frames)):
            connection.sendall(wire.encode_frame(reply))
    except (EOFError, OSError):  # The other end has hung up.
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def replies(compiler: GrammarCompiler, messages: Iterator[Question]) -> Iterator[GrammarReply]:
    """Answer the messages of one connection, in order."""
    matcher: GrammarMatcher | None = None
    low_priority, credit_s = False, 0.0
    for message in messages:
        try:
            if isinstance(message, Check):
                yield _within_limits(compiler, message)
            elif isinstance(message, Start):
                start, matcher, credit_s = message, None, BURST_CPU_S
            elif isinstance(message, DraftMasks):
                masks = matcher.draft_masks(message.sample, message.token_ids) if matcher else iter(())
                for _ in message.token_ids:
                    yield GrammarReply(next(masks, b""), low_priority=low_priority)
            else:
                matcher = matcher or GrammarMatcher(compiler, start.grammar, start.n)
                started_s = time.thread_time()
                mask = matcher.next_mask(message.sample, message.token_ids)
                credit_s += TOKEN_CPU_S * len(message.token_ids) / start.n - (time.thread_time() - started_s)
                credit_s = min(credit_s, BURST_CPU_S)
                if credit_s < 0 and not low_priority:
                    low_priority = True
                    os.nice(LOW_PRIORITY)
                yield GrammarReply(mask, low_priority=low_priority, forced=matcher.forced_tokens(message.sample))
        except RequestError as error:
            yield GrammarReply(error=(error.code, error.message), low_priority=low_priority)


def _within_limits(compiler: GrammarCompiler, check: Check) -> GrammarReply:
    """Run a check with a small stack and a timer."""
    if check.low_priority:
        os.nice(LOW_PRIORITY)
    threading.stack_size(CHECK_STACK_BYTES)
    # The timer counts CPU time, so that a busy machine gives the same verdict. Its signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, check.cpu_s)
    try:
        return ThreadPoolExecutor(1).submit(_check, compiler, check).result()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _check(compiler: GrammarCompiler, check: Check) -> GrammarReply:
    """Raise RequestError for a bad grammar, or for JSON that does not fit its schema."""
    schemas = Grammar.decode(check.grammar).schemas
    if isinstance(check, Validate):
        validation.validate(check.finished, schemas[check.finished.tool])
        return GrammarReply()
    for tool, schema in schemas.items():
        validation.validator(tool, schema)
    return GrammarReply(is_fallback=_try_first_tokens(compiler, check.grammar))


def _try_first_tokens(compiler: GrammarCompiler, grammar: str) -> bool:
    """Compute a few masks, since much compiling waits for one, and tell whether a looser form is in use."""
    matcher, choose = GrammarMatcher(compiler, grammar), random.Random(0).choice
    token_ids: list[int] = []
    for _ in range(CHECKED_TOKENS):
        allowed = np.unpackbits(np.frombuffer(matcher.next_mask(0, token_ids), np.uint8), bitorder="little")
        token_ids = [int(choose(allowed.nonzero()[0].tolist()))]
    return matcher.is_fallback


if __name__ == "__main__":
    main()
