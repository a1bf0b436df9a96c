"""Send each command to the primary that holds its key: a single server, a Sentinel's, or a Cluster's."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

from valkey import ConnectionPool, Valkey, exceptions
from valkey.cluster import parse_cluster_slots
from valkey.crc import VALKEY_CLUSTER_HASH_SLOTS, key_slot
from valkey.sentinel import MasterNotFoundError, Sentinel

from kv_store.connectors.valkey.connection import Command, StoreConnection, make_pool
from kv_store.connectors.valkey.url import Address, ValkeyUrl

CLIENT_ERRORS = (exceptions.ValkeyError, OSError, ValueError)
REFRESH_INTERVAL_S = 1.0
_MAX_REDIRECTS = 5


class SlotRange(NamedTuple):
    last_slot: int
    primary: Address


class Topology:
    """The primaries of a store, and the connections to them. Here the URL's one server holds every key.

    Where the primaries can change, a background thread asks for them every second. Waiting for an error would not do:
    after a planned failover, the old primary still takes writes for a while.
    """

    def __init__(self, url: ValkeyUrl) -> None:
        self._url = url
        self._pools: dict[Address, ConnectionPool] = {}
        self._slot_map: list[SlotRange] = []
        self._outdated = True
        self._closed = threading.Event()
        if url.mode != "standalone":
            threading.Thread(target=self._refresh, name="valkey-refresh", daemon=True).start()

    def slot_map(self) -> list[SlotRange]:
        """Return the primary of each range of hash slots, in the order of the slots."""
        if self._outdated:
            self._slot_map = self._discover()
            self._outdated = False
        return self._slot_map

    def primaries(self) -> set[Address]:
        return {primary for _, primary in self.slot_map()}

    def primary_of(self, name: bytes) -> Address:
        ranges = self.slot_map()
        index = bisect_left(ranges, key_slot(name), key=lambda slots: slots.last_slot)
        return ranges[min(index, len(ranges) - 1)].primary

    def run(self, commands: Sequence[Command], targets: Sequence[memoryview | None] = ()) -> list[Any]:
        """Run commands whose first argument is their only key, as `StoreConnection.run_pipeline` does."""
        return self.run_on(self.slot_map()[0].primary, commands, targets) if commands else []

    def run_on(
        self, address: Address, commands: Sequence[Command], targets: Sequence[memoryview | None] = ()
    ) -> list[Any]:
        """Run a pipeline on a connection that no other thread uses meanwhile."""
        if address not in self._pools:
            mode = self._url.mode if self._url.mode == "cluster" else "standalone"
            self._pools.setdefault(address, make_pool(self._url, address, mode))
        pool = self._pools[address]
        connection = pool.get_connection("PIPELINE")
        try:
            return cast(StoreConnection, connection).run_pipeline(commands, targets)
        except BaseException:
            connection.disconnect()  # A reply may still be on its way.
            raise
        finally:
            pool.release(connection)

    def reset(self) -> None:
        """Close the idle connections and forget the primaries, so that the next call starts afresh."""
        self._outdated = True
        for pool in list(self._pools.values()):
            pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        self._closed.set()
        self.reset()

    def _discover(self) -> list[SlotRange]:
        return _all_slots(self._url.seeds[0])

    def _refresh(self) -> None:
        while not self._closed.wait(REFRESH_INTERVAL_S):
            if self._slot_map:  # A connector that has not been used does no I/O.
                with suppress(*CLIENT_ERRORS):  # The known primaries may still work. If not, the next call says why.
                    self._slot_map = self._discover()


class SentinelTopology(Topology):
    """The one primary that the sentinels name."""

    def __init__(self, url: ValkeyUrl) -> None:
        super().__init__(url)
        self._pools = {seed: make_pool(url, seed, "sentinel") for seed in url.seeds}
        self._clients = [Valkey(connection_pool=pool) for pool in self._pools.values()]

    def _discover(self) -> list[SlotRange]:
        sentinel = Sentinel([])
        sentinel.sentinels = self._clients.copy()  # It moves the one that answers to the front, without a lock.
        with suppress(MasterNotFoundError):
            primary = Address(*sentinel.discover_master(self._url.service))
            self._clients = sentinel.sentinels
            return _all_slots(primary)
        self._clients[0].ping()  # This raises the cause if the sentinel cannot be reached or refuses the login.
        raise exceptions.ConnectionError(f"the sentinels know no working primary of the service {self._url.service!r}")


class ClusterTopology(Topology):
    """The primaries of a Valkey Cluster, each with the keys of its hash slots.

    `ValkeyCluster` 6.2 is not used. Even with retries off, it waits for a hung primary once more for each of its keys
    in a pipeline (9 timeouts for 8 keys). It raises AttributeError while a slot migrates to a new node, and it needs
    the right to run COMMAND.
    """

    def __init__(self, url: ValkeyUrl) -> None:
        super().__init__(url)
        self._nodes = url.seeds  # They are asked for the slot map in this order.

    def run(self, commands: Sequence[Command], targets: Sequence[memoryview | None] = ()) -> list[Any]:
        targets = targets or [None] * len(commands)
        by_primary: dict[Address, list[int]] = defaultdict(list)
        for index, command in enumerate(commands):
            by_primary[self.primary_of(cast(bytes, command[1]))].append(index)
        replies: list[Any] = [None] * len(commands)
        for primary, indexes in by_primary.items():
            answers = self.run_on(primary, [commands[i] for i in indexes], [targets[i] for i in indexes])
            for index, reply in zip(indexes, answers, strict=True):
                replies[index] = self._follow_redirects(reply, primary, commands[index], targets[index])
        return replies

    def _follow_redirects(self, reply: Any, node: Address, command: Command, target: memoryview | None) -> Any:
        for _ in range(_MAX_REDIRECTS):
            if not isinstance(reply, exceptions.AskError):
                break
            node = Address(reply.host or node.host, reply.port)
            if isinstance(reply, exceptions.MovedError):
                self._outdated = True
                (reply,) = self.run_on(node, [command], [target])
            else:  # The slot is being migrated, and its new primary serves only a command that follows ASKING.
                reply = self.run_on(node, [("ASKING",), command], [None, target])[1]
        return reply

    def _discover(self) -> list[SlotRange]:
        errors: list[Exception] = []
        for node in self._nodes:
            try:
                return self._ask_for_slots(node)
            except CLIENT_ERRORS as error:
                errors.append(error)
        raise errors[0]

    def _ask_for_slots(self, node: Address) -> list[SlotRange]:
        (reply,) = self.run_on(node, [("CLUSTER", "SLOTS")])
        if isinstance(reply, Exception):
            raise reply
        if not reply:
            raise exceptions.ConnectionError("no node of the cluster has been assigned a hash slot")
        shards = parse_cluster_slots(reply, current_host=node.host)
        members = [Address(*member) for shard in shards.values() for member in (shard["primary"], *shard["replicas"])]
        self._nodes = list(dict.fromkeys([node, *self._url.seeds, *members]))
        return sorted(SlotRange(last_slot, Address(*shard["primary"])) for (_, last_slot), shard in shards.items())


TOPOLOGIES = {"standalone": Topology, "sentinel": SentinelTopology, "cluster": ClusterTopology}


def _all_slots(primary: Address) -> list[SlotRange]:
    return [SlotRange(VALKEY_CLUSTER_HASH_SLOTS - 1, primary)]
