"""The public Python API: the names below. Every other module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clusterctl.errors import UsageError as UsageError
    from clusterctl.sdk.async_client import AsyncClient as AsyncClient
    from clusterctl.sdk.client import Client as Client
    from clusterctl.sdk.llm import LLM as LLM
    from clusterctl.sdk.local_cluster import Cluster as Cluster
    from clusterctl.sdk.replies import Delta as Delta
    from clusterctl.sdk.replies import Reply as Reply
    from llm_engine.frontend.request import SamplingParams as SamplingParams
    from llm_engine.frontend.request import StructuredOutputs as StructuredOutputs
    from llm_engine.spec.errors import RequestError as RequestError
    from llm_engine.spec.errors import StartError as StartError

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "AsyncClient": "clusterctl.sdk.async_client",
    "Client": "clusterctl.sdk.client",
    "Cluster": "clusterctl.sdk.local_cluster",
    "Delta": "clusterctl.sdk.replies",
    "LLM": "clusterctl.sdk.llm",
    "Reply": "clusterctl.sdk.replies",
    "RequestError": "llm_engine.spec.errors",
    "SamplingParams": "llm_engine.frontend.request",
    "StartError": "llm_engine.spec.errors",
    "StructuredOutputs": "llm_engine.frontend.request",
    "UsageError": "clusterctl.errors",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'clusterctl' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
