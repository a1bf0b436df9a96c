"""Give a process as many open files as it may have, and log when it runs out of them.

Each client connection takes one. The HTTP and gRPC libraries drop new connections in silence when none is left.
"""

import logging
import os
import resource
import threading
import time
from contextlib import suppress
from functools import cache
from typing import NoReturn

logger = logging.getLogger(__name__)
CHECK_EVERY_S = 1.0
QUIET_S = 60.0
NEARLY_ALL = 0.95


@cache
def watch_open_files() -> None:
    """Raise this process's soft limit to its hard limit, and watch its use from a thread. A later call does nothing."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS refuses a soft limit that is unlimited
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    threading.Thread(target=_watch, args=(os.open(os.devnull, os.O_RDONLY),), name="open files", daemon=True).start()


def _watch(spare: int) -> NoReturn:
    while True:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            # A new descriptor gets the lowest free number, so all those below it are in use.
            os.close(in_use := os.dup(spare))
        except OSError:
            in_use = limit
        if in_use >= NEARLY_ALL * limit:
            logger.error(
                f"this process has {in_use:,} of its {limit:,} open files in use, and new connections fail without "
                "one; raise the limit (`ulimit -n`, or LimitNOFILE in systemd) and start again"
            )
            time.sleep(QUIET_S)
        time.sleep(CHECK_EVERY_S)
