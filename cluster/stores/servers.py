"""Turn `--store` into tiers, and start and stop the stores that the cluster owns."""

import math
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from cluster.stores.processes import Reaper, ServerCommand, find_vineyardd, server_bytes, valkey_launch, vineyard_launch
from kv_store.chunk_format import stored_bytes
from kv_store.connector import StoreError
from kv_store.factory import open_connector, probe_store
from kv_store.spec import StoreSpec
from kv_store.urls import BARE_NAMES, StoreChoice, parse_store
from llm_engine.config import EngineConfig
from llm_engine.planning.host_memory import OtherParts
from llm_engine.planning.machine import free_memory_bytes
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import format_size

_START_TIMEOUT_S = 30.0
_MAX_SOCKET_PATH_BYTES = 100
_DEFAULT_TOKENS = 65_536
_DEFAULT_SEQUENCES = 4  # A default size holds this many full-length sequences, if that is more.
_LEAST_OWNED_BYTES = 1 << 30  # A larger model may be added later.
_SMALL_BYTES = 64 << 20
_DISK_FACTOR = 8
_FREE_SHARE = 4  # A default size takes at most a quarter of what is free.
_SERVER_SHARE = 2  # On the user's server it takes at most half of the limit, since memory fragments.
_UNKNOWN_SERVER_BYTES = 1 << 30


class Store:
    """One tier. It has a `folder` if the cluster owns it, and a `command` if it also has a server."""

    def __init__(self, spec: StoreSpec, folder: Path | None = None, command: ServerCommand | None = None) -> None:
        self.spec, self._folder, self._command = spec, folder, command
        self._reaper: Reaper | None = None
        self._lock = threading.RLock()

    @property
    def pid(self) -> int | None:
        reaper = self._reaper
        return reaper.server.pid if reaper and reaper.server else None

    def alive(self) -> bool:
        """Return False if the cluster's own server has exited. The router finds out whether a store answers."""
        reaper = self._reaper
        return self._command is None or bool(reaper and reaper.server and reaper.server.poll() is None)

    def ping(self) -> None:
        """Raise StoreError unless the store answers."""
        with closing(open_connector(self.spec)) as connector:
            connector.ping()

    def start(self) -> None:
        """Return once the store can be used. One that the cluster owns is started anew, and empty."""
        with self._lock:
            self.stop()
            try:
                if self._folder:
                    self._reaper = Reaper(self._folder)
                    if self._command:
                        self._reaper.launch(self._command)
                self._wait_for_answer()
                self._check_server()
            except (OSError, StoreError) as error:
                self.stop()
                remedy = "" if self.spec.owned else " (check --store)"
                raise StartError(f"the {self.spec.kind} store cannot be used: {error}{remedy}") from error

    def stop(self) -> None:
        with self._lock:
            reaper, self._reaper = self._reaper, None
            if reaper:
                reaper.close()

    def _wait_for_answer(self) -> None:
        deadline = time.monotonic() + (_START_TIMEOUT_S if self._command else 0)
        with closing(open_connector(self.spec)) as connector:
            while True:
                try:
                    return connector.ping()
                except StoreError as error:
                    if self._reaper and not self.alive():
                        raise StoreError(f"its server ended at once: {self._reaper.last_log_line()}") from None
                    if time.monotonic() >= deadline or not isinstance(error.__cause__, OSError):
                        raise
                time.sleep(0.02)

    def _check_server(self) -> None:
        """Raise StoreError if a server that answers still cannot be used."""


class UsersServer(Store):
    """A store whose server the user runs. Its size is final once it has started."""

    def __init__(self, spec: StoreSpec, size_given: bool, min_bytes: int) -> None:
        super().__init__(spec)
        self._size_given, self._min_bytes = size_given, min_bytes

    def _check_server(self) -> None:
        """Try each call that a hand-off needs, and fit a default size to the server.

        A full server passes, since the router makes room in it.
        """
        with closing(open_connector(self.spec)) as connector:
            probe_store(connector)
            if self._size_given:
                return
            limit_bytes = connector.memory_limit_bytes()
        max_bytes = limit_bytes // _SERVER_SHARE if limit_bytes else max(_UNKNOWN_SERVER_BYTES, self._min_bytes)
        if max_bytes < self._min_bytes:
            raise StoreError(f"half of its memory limit cannot hold one chunk of KV ({self._min_bytes:,} bytes)")
        self.spec = replace(self.spec, capacity_bytes=min(self.spec.capacity_bytes, max_bytes))


def plan_stores(
    stores: Sequence[str],
    size_bytes: int | None,
    config: EngineConfig,
    run_folder: Path,
    password: str | None,
    max_bytes: int | None = None,
) -> list[Store]:
    """Return the tiers without starting them. `size_bytes` and `password` are for those that name none.

    A store in memory that is given no size takes at most `max_bytes`.
    """
    planned: list[Store] = []
    memory_bytes = free_memory_bytes()
    for number, text in enumerate(stores, 1):
        try:
            choice = parse_store(text)
            choice = replace(choice, size_bytes=choice.size_bytes or size_bytes)
            if choice.target in BARE_NAMES:
                folder = run_folder.absolute() / f"store-{number}"
                store = _plan_owned(choice, config, folder, memory_bytes, max_bytes)
                memory_bytes -= 0 if store.spec.kind == "file" else store.spec.capacity_bytes
            else:
                store = _plan_given(choice, config, password)
            _check(store.spec, config, [other.spec for other in planned])
        except ValueError as error:
            raise StartError(f"--store{f' number {number}' if len(stores) > 1 else ''}: {error}") from None
        planned.append(store)
    return planned


def sizing_config(configs: Sequence[EngineConfig]) -> EngineConfig:
    """Return the config by which the stores of several models are sized: that of the one with the most KV."""
    return replace(
        max(configs, key=_wanted_bytes), store_bytes=shared_store_bytes(each.store_bytes for each in configs)
    )


def shared_store_bytes(planned: Iterable[int | None]) -> int | None:
    """Return the largest default size of a store, from what each model's plan leaves for one as if it were alone.

    Every model must fit beside it, and it is divided so that several can.
    """
    sizes = [size for size in planned if size is not None]
    return min(*sizes, max(sizes) // len(sizes)) if sizes else None


def note_on_small_store(configs: Sequence[EngineConfig], spec: StoreSpec) -> str | None:
    """Name the model that leaves a store too small for the others, if one does."""
    tightest = min(configs, key=lambda config: math.inf if config.store_bytes is None else config.store_bytes)
    if len(configs) == 1 or spec.capacity_bytes != tightest.store_bytes or spec.capacity_bytes >= _SMALL_BYTES:
        return None
    return (
        f"{tightest.name} leaves only {format_size(spec.capacity_bytes)} for the store that all models share, so "
        "little KV outlasts a sleep; raise --memory, or add a folder as in --store file:///PATH"
    )


def with_stores(process_bytes: int, stores: Sequence[str], size_bytes: int | None) -> OtherParts:
    """Return what a host runs besides workers: processes of this size, and those of `stores` that are in memory."""
    sizes = []
    for text in stores:
        with suppress(ValueError):  # `plan_stores` reports it.
            if (choice := parse_store(text)).target in BARE_NAMES and not _is_folder(choice):
                sizes.append(choice.size_bytes or size_bytes)
    sized_bytes, unsized = sum(server_bytes(size) for size in sizes if size), sizes.count(None)
    return OtherParts(process_bytes + unsized * server_bytes(0), sized_bytes, unsized)


def with_host_stores(stores: Sequence[str], size_bytes: int | None) -> OtherParts:
    """Return what a host other than that of `up` runs besides workers, which is a server for each Vineyard."""
    return with_stores(0, [text for text in stores if not text.strip().startswith("valkey")], size_bytes)


def with_started_stores(others: OtherParts, stores: Iterable[StoreSpec]) -> OtherParts:
    """Return the same parts once all of a host's stores have their sizes."""
    sizes = (server_bytes(spec.capacity_bytes) for spec in stores if spec.owned and spec.kind != "file")
    return OtherParts(others.size_bytes - others.unsized_stores * server_bytes(0), sum(sizes))


def capacity_on_host(text: str, size_bytes: int | None, config: EngineConfig, max_bytes: int) -> int:
    """Return the size of this `--store` on another host, whose plan leaves it `max_bytes` by default."""
    return parse_store(text).size_bytes or size_bytes or min(_owned_bytes(config), max_bytes)


def socket_in(folder: Path) -> Path:
    """Return a path for a Unix socket in `folder`, or in a new folder if that path would be too long."""
    if len(os.fsencode(folder / "socket")) > _MAX_SOCKET_PATH_BYTES:
        folder = Path("/tmp", f"clusterctl-{secrets.token_hex(8)}")  # $TMPDIR can be too long as well.
    return folder / "socket"


def _is_folder(choice: StoreChoice) -> bool:
    return choice.target == "auto" and find_vineyardd() is None


def _plan_owned(
    choice: StoreChoice, config: EngineConfig, folder: Path, memory_bytes: int, max_bytes: int | None
) -> Store:
    if _is_folder(choice):
        size_bytes = choice.size_bytes or min(_owned_bytes(config), _free_disk_bytes(folder) // _FREE_SHARE)
        return Store(_spec(choice, folder.as_uri(), size_bytes, owned=True), folder)

    max_bytes = memory_bytes if max_bytes is None else max_bytes
    size_bytes = choice.size_bytes or min(_owned_bytes(config), memory_bytes // _FREE_SHARE, max_bytes)
    if size_bytes > memory_bytes:
        raise ValueError(f"it is to hold {_mib(size_bytes)}, but {_mib(memory_bytes)} is free; lower --store-size")
    socket = socket_in(folder)
    if choice.target == "valkey":
        spec = _spec(choice, f"valkey://{quote(str(socket))}", size_bytes, owned=True, password=secrets.token_hex(32))
        return Store(spec, socket.parent, valkey_launch(spec, socket))
    spec = _spec(choice, f"vineyard://{quote(str(socket))}", size_bytes, owned=True)
    return Store(spec, socket.parent, vineyard_launch(spec, socket))


def _plan_given(choice: StoreChoice, config: EngineConfig, password: str | None) -> Store:
    url, size_bytes = urlsplit(choice.target), _wanted_bytes(config) or _LEAST_OWNED_BYTES
    if choice.username and not (choice.password or password):
        raise ValueError("it names a user but no password; write :PASSWORD@HOST, or set $CLUSTERCTL_STORE_PASSWORD")
    if url.scheme == "file":
        size_bytes = min(size_bytes * _DISK_FACTOR, _free_disk_bytes(Path(unquote(url.path))) // _FREE_SHARE)
    spec = _spec(choice, choice.target, choice.size_bytes or size_bytes)
    spec = replace(spec, password=choice.password or password, secret_options=choice.secret_options)
    return Store(spec) if url.scheme == "file" else UsersServer(spec, bool(choice.size_bytes), _min_bytes(config))


def _spec(choice: StoreChoice, url: str, size_bytes: int, **more: Any) -> StoreSpec:
    return StoreSpec(url, size_bytes, choice.namespace, ttl_s=choice.ttl_s, timeout_s=choice.timeout_s, **more)


def _check(spec: StoreSpec, config: EngineConfig, others: Sequence[StoreSpec]) -> None:
    open_connector(spec).close()
    if any(_location(other) == _location(spec) for other in others):
        raise ValueError("it repeats an earlier tier; leave it out, or give it another ?namespace=")
    if spec.capacity_bytes < (min_bytes := _min_bytes(config)):
        raise ValueError(
            f"{spec.capacity_bytes:,} bytes cannot hold one chunk of this model's KV ({min_bytes:,} bytes); "
            "raise --store-size or --memory"
        )


def _location(spec: StoreSpec) -> object:
    if spec.kind != "valkey":
        return spec.url.rstrip("/"), spec.namespace
    from kv_store.connectors.valkey.url import ValkeyUrl  # Only this store needs valkey-py, which is slow to import.

    return ValkeyUrl(spec).location, spec.namespace


def _min_bytes(config: EngineConfig) -> int:
    return stored_bytes(config.layout.stored_bytes(config.layout.hit_tokens))


def _wanted_bytes(config: EngineConfig) -> int:
    return config.layout.stored_bytes(max(_DEFAULT_TOKENS, _DEFAULT_SEQUENCES * config.max_model_len))


def _owned_bytes(config: EngineConfig) -> int:
    return max(_wanted_bytes(config), _LEAST_OWNED_BYTES)


def _free_disk_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.0f} MiB"
