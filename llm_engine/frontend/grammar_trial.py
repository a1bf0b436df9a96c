"""The process behind `GrammarChecker`. Its input is JSON lines: the engine's config, then one grammar a line.

It answers each grammar with a line that holds what is wrong with it, or "". Each trial runs in a fork, so a
crash or a timeout does not cost the loaded tokenizer.
"""

import os
import random
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from llm_engine.frontend.matcher import GrammarCompiler
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError

TRIAL_CPU_S = 2.0
TRIAL_TOKENS = 8
_STACK_BYTES = 2 << 20  # less than a worker's threads have, so what passes here fits there
_TOO_COMPLEX = f"the grammar is nested too deeply or takes over {TRIAL_CPU_S:g} s to compile; simplify it"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose end closes our input
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    compiler = GrammarCompiler(msgspec.json.decode(sys.stdin.buffer.readline(), type=EngineConfig))
    for line in sys.stdin.buffer:
        try:
            compiler.tokenizer()
        except RequestError as error:
            _answer(error.message)
            continue
        if (child := os.fork()) == 0:
            _trial_and_exit(compiler, msgspec.json.decode(line))
        if os.waitpid(child, 0)[1] != 0:
            _answer(_TOO_COMPLEX)


def _trial_and_exit(compiler: GrammarCompiler, grammar: str) -> None:
    try:
        # CPU time, so that a busy machine gives the same verdict. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, TRIAL_CPU_S)
        problem = ThreadPoolExecutor(1).submit(_problem, compiler, grammar).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        _answer(problem)
        os._exit(0)
    finally:
        os._exit(1)


def _problem(compiler: GrammarCompiler, grammar: str) -> str:
    """Much of the compiling is put off until a mask needs it, so go a few tokens into the grammar."""
    choose = random.Random(0).choice
    try:
        matcher = compiler.compile(grammar)
        for _ in range(TRIAL_TOKENS):
            matcher.advance(int(choose(matcher.allowed().nonzero()[0].tolist())))
    except RequestError as error:
        return error.message
    return ""


def _answer(problem: str) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(problem) + b"\n")


if __name__ == "__main__":
    main()
