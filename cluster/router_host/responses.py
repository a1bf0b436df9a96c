"""The supervisor has no calls for stored responses."""

from cluster.process.rpc import Handlers


def response_handlers() -> Handlers:
    return {}
