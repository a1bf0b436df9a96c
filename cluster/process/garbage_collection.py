"""Keep Python's garbage collector from pausing the streams."""

import gc

GROWTH_OBJECTS = 5000


def calm_collector() -> None:
    """Call it once a serving process has started.

    A full collection takes tens of milliseconds under load. What the start made lives for ever, so none need visit
    it. And a request leaves no cycle behind, so none need run until the process has really grown.
    """
    gc.freeze()
    gc.set_threshold(GROWTH_OBJECTS)
