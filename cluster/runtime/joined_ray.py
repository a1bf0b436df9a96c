"""Join a Ray cluster that the user runs. It removes our actors when this process ends, however it ends."""

import asyncio
import errno
import logging
import os
import secrets
import time

import grpc
import ray

from cluster.process.ports import split
from cluster.runtime.environment import check_confined
from cluster.runtime.node_tasks import own_node
from llm_engine.spec.errors import StartError

SILENCE_S = 15.0
PROBE_TIMEOUT_S = 5.0
AUTHENTICATION_TIMEOUT_S = 30.0
GET_CLUSTER_ID = "/ray.rpc.NodeInfoGcsService/GetClusterId"  # Every client's first call; it takes an empty message.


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
            await asyncio.to_thread(_check_authentication, self._address)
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
        node = own_node()
        self._vital["node on this host"] = node["NodeManagerAddress"], node["NodeManagerPort"]


async def _answers(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), PROBE_TIMEOUT_S)
    except (OSError, UnicodeError) as error:  # a timeout too
        return getattr(error, "errno", None) == errno.EMFILE  # our own lack of open files is not Ray's silence
    writer.close()
    return True


def _check_authentication(address: str) -> None:
    """Call the head without credentials, and raise StartError unless it turns the call away.

    Our own settings do not tell, since an open Ray ignores a token.
    """
    with grpc.insecure_channel(f"dns:///{address}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(GET_CLUSTER_ID)(b"", timeout=AUTHENTICATION_TIMEOUT_S)
        except grpc.RpcError as error:
            # With TLS, Ray takes only clients that have a certificate, and so drops this connection.
            uses_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
            if error.code() == (grpc.StatusCode.UNAVAILABLE if uses_tls else grpc.StatusCode.UNAUTHENTICATED):
                return
            raise StartError(
                f"--ray-address {address} does not answer as Ray's head would ({error.code().name}); "
                "give the head's address, and the same $RAY_USE_TLS"
            ) from None
    raise StartError(
        f"Ray at {address} has no authentication, so whoever reaches it can run code on its hosts and read the "
        "prompts; start it and `up` with RAY_AUTH_MODE=token and one token, or say --allow-no-key"
    )
