"""`clusterctl down` stops a cluster by a signal to its reaper."""

from contextlib import suppress

import psutil

from clusterctl.commands.options import Name
from clusterctl.launch.processes import kill_descendants, wait_for_end
from clusterctl.launch.state import DEFAULT_NAME, StateFolder


def down(name: Name = DEFAULT_NAME) -> None:
    """Let streams finish, then stop everything that `up` started."""
    folder = StateFolder(name)
    state = folder.read()
    reaper = state.reaper.find() if state else None
    if state and reaper:
        with suppress(psutil.NoSuchProcess):
            reaper.terminate()
            if not wait_for_end(reaper, state.stop_timeout_s + 15):
                kill_descendants(reaper)
                reaper.kill()
    if state:
        folder.forget(state.run_folder)  # a reaper that was killed leaves its files behind
    print(f"Cluster {name!r} has stopped." if reaper else f"No cluster named {name!r} is running.")
