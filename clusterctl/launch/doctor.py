"""The process behind `clusterctl doctor`. It takes the steps of `up`, except that it starts no Ray."""

import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from io import TextIOWrapper
from pathlib import Path
from typing import Literal, NamedTuple, cast
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from cluster.process.ports import PortClaims
from cluster.stores.servers import Store, note_on_small_store, plan_stores, sizing_config
from clusterctl.errors import UsageError
from clusterctl.launch.settings import make_settings
from clusterctl.launch.spec import LaunchSpec
from clusterctl.launch.state import StateFolder
from kv_store.connector import Failure, StoreError
from kv_store.factory import open_connector, probe_store
from llm_engine.backends.cpu.host import host_arithmetic
from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.disk_cache import cache_folder
from llm_engine.parallel.cores import usable_cores
from llm_engine.planning.host_memory import NO_OTHER_PARTS
from llm_engine.planning.images import describe_images
from llm_engine.planning.machine import free_memory_bytes
from llm_engine.planning.plan import plan_engine
from llm_engine.planning.sizing import describe_weights
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import parse_size
from router.frontend.tls import watch_certificate

LOW_DISK_BYTES = 2 << 30


class Finding(NamedTuple):
    """What a check found. Any but `ok` ends with its remedy, and only a `fail` keeps `up` from starting."""

    level: Literal["ok", "warn", "fail"]
    text: str


class Doctor:
    """The checks. Each public method after `findings` is one, whose name is printed beside what it finds."""

    def __init__(self, spec: LaunchSpec, scratch: Path) -> None:
        self._spec, self._options, self._scratch = spec, spec.options, scratch
        self._engines = [msgspec.convert(each, EngineOptions, from_attributes=True) for each in spec.models]
        self._ranks = [max(each.prefill_tp, each.decode_tp) for each in self._engines]  # one worker's, at least
        self._others = NO_OTHER_PARTS
        self._configs: list[EngineConfig] = []

    def findings(self) -> Iterator[tuple[str, Finding]]:
        """Run every check, also after one has failed, and yield each finding with its check's name."""
        checks: tuple[Callable[[], Iterator[Finding]], ...]
        checks = self.command, self.machine, self.folders, self.options, self.ports, self.model, self.memory, self.store
        for check in checks:
            try:
                yield from ((check.__name__, finding) for finding in check())
            except (StartError, UsageError) as error:
                yield check.__name__, Finding("fail", str(error))

    def command(self) -> Iterator[Finding]:
        ours, found = Path(sys.executable).with_name("clusterctl"), shutil.which("clusterctl")
        module = shlex.join([sys.executable, "-m", "clusterctl"])
        remedy = f"put {ours.parent} first on PATH, or run `{module}`" if ours.exists() else f"run `{module}`"
        if not found:
            yield Finding("warn", f"clusterctl is not on PATH; {remedy}")
        elif ours.exists() and ours.samefile(found):
            yield Finding("ok", f"{found} is first on PATH")
        else:
            yield Finding("warn", f"another clusterctl, {found}, is first on PATH (Kubernetes has one too); {remedy}")

    def machine(self) -> Iterator[Finding]:
        cores = usable_cores()
        kernels = host_arithmetic("bfloat16").split("/")[1]
        system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
        yield Finding("ok", f"{system}, {cores} cores, {kernels} kernels")
        if kernels == "generic":
            yield Finding("warn", "this processor has neither AVX2 nor NEON, so it is slow; use a newer one or a GPU")
        if (load := os.getloadavg()[0]) > (os.cpu_count() or cores):
            yield Finding("warn", f"the load average is {load:.1f}, so tokens will come slowly; stop other programs")

    def folders(self) -> Iterator[Finding]:
        state = StateFolder(self._options.name).path
        for folder, variable in ((state, "$CLUSTERCTL_HOME"), (cache_folder(), "$CLUSTERCTL_CACHE")):
            nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                yield Finding("fail", f"{folder} cannot be written; set {variable} to a folder that can")
            elif (free := shutil.disk_usage(nearest).free) < LOW_DISK_BYTES:
                yield Finding("warn", f"{folder} has only {_size(free)} free; make room, or set {variable}")
            else:
                yield Finding("ok", f"{folder} has {_size(free)} free")

    def options(self) -> Iterator[Finding]:
        options = replace(self._options, grpc_port=0, http_port=0, dashboard_port=0, metrics_port=None)
        any_ports = replace(self._spec, options=options)
        settings = make_settings(any_ports, StateFolder(self._options.name), self._scratch, PortClaims(), "")
        if settings.ray_address:
            yield Finding("warn", "only this host is checked, for one worker; run doctor on Ray's other nodes too")
        else:
            self._ranks, self._others = [model.max_ranks for model in settings.models], settings.other_parts
        frontend = settings.frontend
        tls = "" if watch_certificate(frontend.tls_cert, frontend.tls_key) else "no "
        keys = "" if frontend.api_keys or frontend.api_key_file else "no "
        yield Finding("ok", f"on {frontend.host}, with {keys}API keys, and {tls}TLS")

    def ports(self) -> Iterator[Finding]:
        options = self._options
        wanted = [(options.host, options.grpc_port, "--grpc-port"), (options.host, options.http_port, "--http-port")]
        if options.metrics_port is not None:
            wanted.append((options.host, options.metrics_port, "--metrics-port"))
        if not options.ray_address:  # A Ray that is joined has its own dashboard.
            wanted.append(("127.0.0.1", options.dashboard_port, "--dashboard-port"))
        claims = PortClaims()
        own = self._ports_of_running_cluster()
        for host, port, flag in wanted:
            if port in own:
                yield Finding("ok", f"{flag} {port} is in use by this cluster, which is running")
                continue
            try:
                claims.claim(host, port, flag)
                yield Finding("ok", f"{flag} {port} is free" if port else f"{flag} takes any free port")
            except StartError as error:
                yield Finding("fail", str(error))

    def model(self) -> Iterator[Finding]:
        for engine, ranks in zip(self._engines, self._ranks, strict=True):
            try:
                config = plan_engine(engine, ranks, lambda line: print(line, file=sys.stderr), others=self._others)
            except StartError as error:
                elsewhere = Finding("warn", f"no worker can run on this host: {error}")
                yield elsewhere if self._options.ray_address else Finding("fail", str(error))
                continue
            self._configs.append(config)
            layout = config.layout
            how = f"{layout.dtype} on {config.device}, {config.backend} backend, {layout.kv_dtype} KV cache"
            how = f"an encoder in {layout.dtype} on {config.device}" if config.is_encoder else how
            yield Finding("ok", f"{config.model}: {how}, up to {config.max_model_len:,} tokens")
            if config.vision:
                yield Finding("ok", f"{config.model} takes images: {describe_images(config)}")
            yield from (Finding("warn", note) for note in config.notes)

    def memory(self) -> Iterator[Finding]:
        """Report the memory. A model or a KV cache that does not fit has been refused by `model`."""
        text = f"{_size(free_memory_bytes())} is free"
        for config in self._configs:
            whose = f" of {config.name}" if len(self._engines) > 1 else ""
            text += f"; the weights{whose} take {describe_weights(config)}"
            if not config.is_encoder:
                text += f"; each worker's KV cache takes up to {_size(config.num_blocks * config.layout.block_bytes)}"
        yield Finding("ok", text)

    def store(self) -> Iterator[Finding]:
        if not self._configs:
            yield Finding("warn", "not checked, since its size depends on the model; mend that first")
            return
        options, size_bytes = self._options, None
        with suppress(ValueError):  # `options` has reported it
            size_bytes = parse_size(options.store_size) if options.store_size else None
        password, config = self._spec.secrets.store_password, sizing_config(self._configs)
        for store in plan_stores(options.store, size_bytes, config, self._scratch, password, config.store_bytes):
            try:
                store.start()
                yield _try_writing(store)
                if note := note_on_small_store(self._configs, store.spec):
                    yield Finding("warn", note)
            except StartError as error:
                yield Finding("fail", str(error))
            finally:
                store.stop()

    def _ports_of_running_cluster(self) -> set[int | None]:
        state = StateFolder(self._options.name).read()
        if not (state and state.serving and state.reaper.find()):
            return set()
        serving = state.serving
        urls = f"//{serving.grpc}", serving.http, serving.dashboard, serving.metrics
        return {urlsplit(url).port for url in urls if url}


def _try_writing(store: Store) -> Finding:
    """Return whether the store keeps a value. One that is full starts, and so is only warned of."""
    spec = store.spec
    with closing(open_connector(spec)) as connector:
        try:
            failure = probe_store(connector)
        except StoreError as error:
            failure = Failure("unavailable", str(error))
    if failure:
        return Finding("warn", f"{spec.kind} answers, but keeps no value ({failure.detail}); mend it or change --store")
    return Finding("ok", f"{spec.kind} takes and returns a value; it may hold {_size(spec.capacity_bytes)}")


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.0f} MiB"


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # for names that the locale cannot encode
    spec = msgspec.json.decode(sys.stdin.buffer.read(), type=LaunchSpec)
    failures = 0
    with tempfile.TemporaryDirectory(prefix="clusterctl-") as scratch:
        for check, (level, text) in Doctor(spec, Path(scratch)).findings():
            print(f"{level:<5} {check:<8} {' '.join(text.split())}", flush=True)
            failures += level == "fail"
    print(f"{failures} to mend before `up` can start." if failures else "Ready for `up`.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
