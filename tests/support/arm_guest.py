"""The program under qemu, which answers the calls of an `EmulatedArm`."""

import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.codegen import jit


def serve(connection, cross_compiles):
    def compile_outside(*arguments):
        connection.send(("compile", arguments))
        return connection.recv()

    if cross_compiles:
        jit.compile_object = compile_outside
    while True:
        host.VARIANTS, function, arguments = connection.recv()
        try:
            reply = "result", function(*arguments)
        except Exception:
            reply = "error", traceback.format_exc()
        connection.send(reply)


if __name__ == "__main__":
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])), cross_compiles="--cross-compile" in sys.argv)
