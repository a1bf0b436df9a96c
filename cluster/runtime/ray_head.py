"""Start the private Ray that a cluster runs on, unless it joins one."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from cluster.process.hangs import keep_awake
from cluster.process.service import first_of
from cluster.runtime.environment import NODE_RESOURCES, check_confined
from cluster.runtime.quiet_ray import make_quiet
from llm_engine.spec.errors import StartError

logger = logging.getLogger(__name__)
START_ATTEMPTS = 3  # Ray gives its raylet a fixed 30 s, which a busy machine can miss
OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes; no tensor passes through it
VITAL = ("gcs_server", "raylet")
HOUSEKEEPING_NICENESS = 10  # a tenth of a busy core: it yields to workers, yet the dashboard answers under load


class RayHead:
    """A Ray head on loopback, which is started and then watched."""

    def __init__(self, folder: Path, dashboard_port: int) -> None:
        self._folder, self._dashboard_port = folder, dashboard_port
        self.dashboard_url = f"http://127.0.0.1:{dashboard_port}"
        self._vital: dict[str, psutil.Process] = {}

    async def start(self, timeout_s: float) -> None:
        # Ray's processes die with the thread that made them; those of the loop's executor last as long as the loop.
        try:
            await asyncio.wait_for(asyncio.to_thread(self._start), timeout_s)
        except TimeoutError:
            raise StartError(f"Ray did not start within {timeout_s:g} s; raise --start-timeout") from None

    async def lost(self) -> str:
        """Wait for the end of a process that Ray cannot go on without, and return its name."""
        return await first_of(self._ended(), *(keep_awake(process.pid) for process in self._vital.values()))

    async def _ended(self) -> str:
        while True:
            for name, process in self._vital.items():
                try:
                    if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                        return name
                except psutil.NoSuchProcess:
                    return name
                except OSError:  # with no open file to spare we cannot look, which is no sign of its end
                    continue
            await asyncio.sleep(1)

    def _start(self) -> None:
        check_confined()
        make_quiet()
        for attempt in range(1, START_ATTEMPTS + 1):
            try:
                self._init()
                break
            except Exception as error:
                if attempt == START_ATTEMPTS:
                    raise StartError(f"Ray did not start: {error}") from error
                logger.warning("Ray did not start; trying again", exc_info=True)
                ray.shutdown()
                for process in _ray_processes():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        for process in _ray_processes():
            with suppress(psutil.Error):
                if process.name() in VITAL:  # the raylet keeps its priority, for the actors inherit it
                    self._vital[process.name()] = process
                else:
                    _lower_priority(process)

    def _init(self) -> None:
        ray.init(
            address="local",
            namespace="clusterctl",
            resources=dict(NODE_RESOURCES),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=self._dashboard_port,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(self._folder),
        )


def _ray_processes() -> list[psutil.Process]:
    """Return our children that run Ray's files, and all their descendants."""
    ray_files, found = os.path.dirname(ray.__file__) + os.sep, []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(word.startswith(ray_files) for word in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def _lower_priority(process: psutil.Process) -> None:
    # Linux keeps a priority for each thread.
    for task in [thread.id for thread in process.threads()] if psutil.LINUX else [process.pid]:
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, task, HOUSEKEEPING_NICENESS)
