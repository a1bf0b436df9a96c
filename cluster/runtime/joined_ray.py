"""Join a Ray cluster that the user runs. It removes our actors when this process ends, however it ends."""

import asyncio
import errno
import logging
import secrets
import time
from pathlib import Path
from typing import Any

import ray

from cluster.process.ports import split
from cluster.runtime.environment import check_confined
from cluster.runtime.ray_authentication import check_authentication
from llm_engine.spec.errors import StartError

SILENCE_S = 15.0
PROBE_TIMEOUT_S = 5.0


class JoinedRay:
    """The Ray at `--ray-address`, which is joined and then watched."""

    def __init__(self, address: str, allow_no_key: bool) -> None:
        self.dashboard_url = ""  # if that Ray has one
        self._address, self._allow_no_key = address, allow_no_key
        self._vital = {f"head at {address}": split(address)}

    async def start(self, timeout_s: float) -> None:
        if not await _answers(*split(self._address)):  # Ray itself would go on trying for minutes
            raise StartError(f"nothing answers at --ray-address {self._address}; give the address of Ray's head")
        if not self._allow_no_key:
            await asyncio.to_thread(check_authentication, self._address)
        try:
            await asyncio.wait_for(asyncio.to_thread(self._join), timeout_s)
        except TimeoutError:
            raise StartError(f"Ray at {self._address} did not let us join within {timeout_s:g} s") from None

    async def lost(self) -> str:
        """Wait until a part that we cannot go on without has stopped answering, and return its name."""
        heard = dict.fromkeys(self._vital, time.monotonic())
        while True:
            for name, place in self._vital.items():
                if await _answers(*place):
                    heard[name] = time.monotonic()
                elif time.monotonic() - heard[name] > SILENCE_S:
                    return name
            await asyncio.sleep(1)

    def _join(self) -> None:
        check_confined()
        try:
            # A namespace of our own, since other clusters on this Ray give their actors the same names.
            namespace = f"clusterctl-{secrets.token_hex(4)}"
            context = ray.init(self._address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise StartError(
                f"cannot join Ray at {self._address}; this host must be one of its nodes, with the same versions of "
                f"Python and Ray, and the same $RAY_AUTH_MODE and token: {error}"
            ) from error
        self.dashboard_url = f"http://{context.dashboard_url}" if context.dashboard_url else ""
        node = live_nodes()[ray.get_runtime_context().get_node_id()]
        self._vital["node on this host"] = node["NodeManagerAddress"], node["NodeManagerPort"]


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def session_folder(node: dict[str, Any]) -> Path:
    """Return the folder of Ray's own files on that node, which the host's owner already cleans up."""
    return Path(node["RayletSocketName"]).parents[1]


async def _answers(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), PROBE_TIMEOUT_S)
    except (OSError, UnicodeError) as error:  # a timeout too
        return getattr(error, "errno", None) == errno.EMFILE  # our own lack of open files is not Ray's silence
    writer.close()
    return True
