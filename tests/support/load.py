"""A steady load whose every answer is known beforehand."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.support.clusters import wait_until


class Load:
    def __init__(self):
        self.results = []
        self.callers = []

    def wait_for(self, condition, number=1):
        """Until that many more results meet the condition. Raises what a caller raised."""
        seen = len(self.results)

        def check():
            for caller in self.callers:
                if caller.done():
                    caller.result()
            return sum(bool(condition(result)) for result in self.results[seen:]) >= number

        wait_until(check)


@contextmanager
def steady_load(call, callers=4):
    """Each caller runs `call(number)` again and again. Leaving the block raises what any of them raised."""
    load, stop, numbers = Load(), threading.Event(), count()

    def keep_calling():
        while not stop.is_set():
            load.results.append(call(next(numbers)))

    with ThreadPoolExecutor(callers) as pool:
        load.callers = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield load
        finally:
            stop.set()
        for caller in load.callers:
            caller.result()
