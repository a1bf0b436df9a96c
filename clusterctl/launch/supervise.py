"""The supervisor's process, which runs the cluster that a launch spec describes.

Its stdin brings the launch spec, then "stop", and ends if the reaper is killed. Events go out on its stdout.
"""

import asyncio
import logging
import os
import secrets
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.process.ports import PortClaims
from cluster.runtime.environment import confine
from clusterctl.launch.processes import kill_descendants
from clusterctl.launch.settings import make_settings
from clusterctl.launch.spec import Event, LaunchSpec
from clusterctl.launch.state import ClusterState, Serving, StateFolder
from llm_engine.checkpoint.source.find import check_local_model
from llm_engine.spec.errors import StartError
from llm_engine.spec.heap import use_one_arena
from router.frontend import stored_responses

logger = logging.getLogger("supervisor")
_exiting = threading.Lock()  # so that one thread cannot exit while another is still clearing up
LONGEST_EVENT = 600  # characters: a pipe takes 4,096 bytes whole or not at all


class Events:
    """The pipe of events to the launcher, which takes over stdout."""

    def __init__(self) -> None:
        # What libraries and children print must not come between the events.
        self._pipe = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(self, event: Event) -> None:
        if _exiting.locked():
            return  # parts fail now only because they are being killed
        logger.log(logging.ERROR if event.kind == "failed" else logging.INFO, "%s: %s", event.kind, event.text)
        os.set_blocking(self._pipe, event.kind == "ready")  # the one event that the launcher cannot do without
        with suppress(BrokenPipeError, BlockingIOError):  # the launcher has detached, or is suspended
            line = msgspec.json.encode(msgspec.structs.replace(event, text=event.text[:LONGEST_EVENT]))
            os.write(self._pipe, line + b"\n")


async def supervise(spec: LaunchSpec, folder: StateFolder, state: ClusterState, events: Events) -> None:
    """Start the cluster, publish its endpoints, and serve until it is stopped."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    watch = folder, state, lambda: loop.call_soon_threadsafe(stop.set)
    threading.Thread(target=_follow_reaper, args=watch, daemon=True).start()
    ports = PortClaims()  # held for as long as the cluster runs
    admin_key = secrets.token_urlsafe(32)
    run_folder = Path(state.run_folder)
    settings = make_settings(spec, folder, run_folder, ports, admin_key)
    stored_responses.check_file(folder.responses_file)
    confine(run_folder / "home", None if settings.ray_address else folder.dashboard_token_file)
    if not settings.ray_address:  # Else only the workers' hosts need the weights.
        for model in settings.models:
            await asyncio.to_thread(check_local_model, model.engine)  # A wrong path starts nothing.

    from cluster.supervisor import Supervisor  # These import Ray, which reads the environment.
    from clusterctl.launch.changes import OptionChanges, unserved_rights

    def note(text: str) -> None:
        events.send(Event("note", text))

    supervisor = Supervisor(settings, lambda text: events.send(Event("progress", text)), note)
    await supervisor.start(OptionChanges(spec, supervisor).handlers())
    for line in unserved_rights(supervisor.deployments):
        note(line)
    folder.admin_key_file.write_text(admin_key)
    folder.write(replace(state, serving=Serving(**supervisor.endpoints, tls_cert=settings.frontend.tls_cert)))
    events.send(Event("ready", tasks={each.name: each.config.task for each in supervisor.deployments.current}))
    await supervisor.serve(stop.wait(), folder.full_disk)


def _follow_reaper(folder: StateFolder, state: ClusterState, stop: Callable[[], object]) -> None:
    """Pass on the reaper's "stop". If the reaper is killed, clean up in its place."""
    while os.read(sys.stdin.fileno(), 1024):
        stop()
    _exiting.acquire()
    try:
        kill_descendants(psutil.Process())
        folder.forget(state.run_folder)
    finally:
        os._exit(1)


def main() -> None:
    use_one_arena()
    folder = StateFolder(sys.argv[1], Path.cwd())
    events = Events()
    status = 1
    start_logging(folder.logs, "supervisor")
    watch_open_files()
    try:
        # Unbuffered, so that a "stop" is left for the thread that waits for it.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            spec = msgspec.json.decode(stdin.readline(), type=LaunchSpec)
        state = folder.read()
        assert state
        asyncio.new_event_loop().run_until_complete(supervise(spec, folder, state, events))
        status = 0
    except StartError as error:
        events.send(Event("failed", str(error)))
    except Exception as error:
        logger.exception("the supervisor failed")
        cause = f"the supervisor failed with {type(error).__name__}: {error}"
        events.send(Event("failed", f"{cause}; see `{folder.command('logs')}`"))
    # The reaper ends every process at once, which is quicker and surer than waiting for Ray's threads.
    _exiting.acquire()
    os._exit(status)


if __name__ == "__main__":
    main()
