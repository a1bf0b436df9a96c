"""The supervisor's process, which runs the cluster that a launch spec describes.

Its stdin brings the launch spec, then "stop", and ends if the reaper is killed. Events go out on its stdout.
"""

import asyncio
import difflib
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
from cluster.process.ports import PortClaims, is_loopback
from cluster.runtime.environment import confine
from cluster.runtime.placement import PlacementRule
from cluster.settings import ClusterSettings
from clusterctl.launch.options import UpOptions
from clusterctl.launch.processes import kill_descendants
from clusterctl.launch.spec import Event, LaunchSpec
from clusterctl.launch.state import ClusterState, Serving, StateFolder
from llm_engine.checkpoint.source.find import check_local_model
from llm_engine.config import EngineOptions
from llm_engine.parallel.cores import usable_cores
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import parse_size
from llm_engine.text.template import read_chat_template
from router.autoscaling import ScalingTargets
from router.frontend import stored_responses
from router.frontend.access import checked_key, read_keys
from router.frontend.http.sites import ANY, parse_hosts, parse_origins
from router.frontend.settings import FrontendSettings, default_processes
from router.settings import DispatchSettings, TenantSettings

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


def make_settings(
    spec: LaunchSpec, folder: StateFolder, run_folder: Path, ports: PortClaims, key: str
) -> ClusterSettings:
    """Read the files that the options name, claim the ports, and return the settings. `key` is this run's admin key."""
    options = spec.options
    names: set[str] = set()
    for file in filter(None, (options.api_key_file, options.admin_key_file)):
        if not (keys := read_keys(Path(file))):
            raise StartError(f"the key file {file} holds no key; write one key a line")
        names.update(filter(None, keys.values()))
    api_keys = _keys(spec.secrets.api_key, "$CLUSTERCTL_API_KEY")
    _check_tenants(options, names, bool(api_keys or options.api_key_file))
    if not (is_loopback(options.host) or api_keys or options.api_key_file or options.allow_no_key):
        raise StartError(
            f"--host {options.host} lets other machines in; give --api-key-file or $CLUSTERCTL_API_KEY, "
            "or say --allow-no-key"
        )
    try:
        store_size_bytes = parse_size(options.store_size) if options.store_size else None
    except ValueError as error:
        raise StartError(f"--store-size: {error}") from None
    size = options.prefill + options.decode
    wait_s = options.placement_timeout
    targets = ScalingTargets(
        options.ttft_slo, options.tpot_slo, options.min_workers or size, options.max_workers or size, options.itl_slo
    )
    return ClusterSettings(
        engine=msgspec.convert(options, EngineOptions, from_attributes=True),
        dispatch=DispatchSettings(
            disaggregate=options.disaggregate,
            routing=options.routing,
            store_cache=options.store_cache,
            request_timeout_s=options.request_timeout,
            queue_timeout_s=options.queue_timeout,
            max_queued=options.max_queued,
            worker_timeout_s=options.worker_timeout,
            pins_file=str(folder.path / "pins.json"),
            objectives=options.objectives,
            tenants=msgspec.convert(options.tenants, dict[str, TenantSettings]),
        ),
        frontend=FrontendSettings(
            host=options.host,
            grpc_port=ports.claim(options.host, options.grpc_port, "--grpc-port"),
            http_port=ports.claim(options.host, options.http_port, "--http-port"),
            api_keys=api_keys,
            admin_keys=(key, *_keys(spec.secrets.admin_key, "$CLUSTERCTL_ADMIN_KEY")),
            api_key_file=options.api_key_file,
            admin_key_file=options.admin_key_file,
            tls_cert=options.tls_cert,
            tls_key=options.tls_key,
            allowed_origins=parse_origins(options.allowed_origins),
            allowed_hosts=parse_hosts(options.allowed_hosts) + (() if is_loopback(options.host) else (ANY,)),
            share_cache=options.share_cache,
            served_model_names=options.served_model_name,
            chat_template=read_chat_template(Path(options.chat_template)) if options.chat_template else None,
            tool_call_parser=options.tool_call_parser,
            responses_file=str(folder.responses_file),
            processes=options.frontends or default_processes(usable_cores()),
        ),
        dashboard_port=0
        if options.ray_address
        else ports.claim("127.0.0.1", options.dashboard_port, "--dashboard-port"),
        ray_address=options.ray_address,
        allow_no_key=options.allow_no_key,
        pools={"prefill": options.prefill, "decode": options.decode},
        placements={
            "prefill": PlacementRule.parse("prefill", options.prefill_resource, options.prefill_label, wait_s),
            "decode": PlacementRule.parse("decode", options.decode_resource, options.decode_label, wait_s),
        },
        autoscaling=targets if options.autoscales else None,
        threads=options.threads,
        stores=options.store,
        store_size_bytes=store_size_bytes,
        store_password=spec.secrets.store_password,
        start_timeout_s=options.start_timeout,
        shutdown_delay_s=options.shutdown_delay,
        shutdown_grace_s=options.shutdown_grace,
        run_folder=run_folder,
        log_folder=folder.logs,
    )


def _check_tenants(options: UpOptions, key_names: set[str], has_api_keys: bool) -> None:
    """Refuse settings that would apply to nobody, since a misspelt name would leave its tenant without limits."""
    if options.tenants and not has_api_keys:
        raise StartError("tenants are told apart by their API keys; give --api-key-file, with lines of `NAME: KEY`")
    for name in options.tenants:
        if name not in key_names:
            close = difflib.get_close_matches(name, key_names, n=1)
            file = options.api_key_file or "an --api-key-file"
            remedy = f"did you mean {close[0]}?" if close else f"add a line `NAME: KEY` to {file}, or remove the tenant"
            raise StartError(f"tenants has {name!r:.80}, but no key has that name; {remedy}")


def _keys(from_environment: str | None, variable: str) -> tuple[str, ...]:
    return (checked_key(from_environment.strip(), variable),) if from_environment else ()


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
        await asyncio.to_thread(check_local_model, settings.engine)  # A wrong path starts nothing.

    from cluster.supervisor import Supervisor  # imports Ray, which reads the environment

    supervisor = Supervisor(
        settings, lambda text: events.send(Event("progress", text)), lambda text: events.send(Event("note", text))
    )
    config = await supervisor.start()
    folder.admin_key_file.write_text(admin_key)
    folder.write(replace(state, serving=Serving(**supervisor.endpoints, tls_cert=settings.frontend.tls_cert)))
    events.send(Event("ready", (*settings.frontend.served_model_names, config.name)[0], embeds=bool(config.pooling)))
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
