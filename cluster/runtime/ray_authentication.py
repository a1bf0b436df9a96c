"""Find out whether a Ray asks for credentials. Our own settings do not tell, since an open Ray ignores a token."""

import os

import grpc

from llm_engine.spec.errors import StartError

GET_CLUSTER_ID = "/ray.rpc.NodeInfoGcsService/GetClusterId"  # Every client's first call; it takes an empty message.
TIMEOUT_S = 30.0


def check_authentication(address: str) -> None:
    """Call the head without credentials, and raise StartError unless it turns the call away."""
    with grpc.insecure_channel(f"dns:///{address}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(GET_CLUSTER_ID)(b"", timeout=TIMEOUT_S)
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
