"""The public Python API. Every module of this package is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clusterctl.errors import UsageError as UsageError
    from clusterctl.sdk.async_client import AsyncClient as AsyncClient
    from clusterctl.sdk.client import Client as Client
    from clusterctl.sdk.llm import LLM as LLM
    from clusterctl.sdk.local_cluster import Cluster as Cluster
    from clusterctl.sdk.replies import Delta as Delta
    from clusterctl.sdk.replies import Embeddings as Embeddings
    from clusterctl.sdk.replies import ModelInfo as ModelInfo
    from clusterctl.sdk.replies import RankedDocument as RankedDocument
    from clusterctl.sdk.replies import Ranking as Ranking
    from clusterctl.sdk.replies import Reply as Reply
    from clusterctl.sdk.replies import Route as Route
    from clusterctl.sdk.replies import RouteEvent as RouteEvent
    from clusterctl.sdk.replies import Sample as Sample
    from clusterctl.sdk.replies import TokenLogprob as TokenLogprob
    from clusterctl.sdk.replies import ToolCall as ToolCall
    from clusterctl.sdk.replies import Usage as Usage
    from llm_engine.spec.errors import RequestError as RequestError
    from llm_engine.spec.errors import StartError as StartError
    from llm_engine.text.request import SamplingParams as SamplingParams
    from llm_engine.text.request import StructuredOutputs as StructuredOutputs

# Imported on first use, so that the command line starts at once.
_MODULES = {
    "AsyncClient": "clusterctl.sdk.async_client",
    "Client": "clusterctl.sdk.client",
    "Cluster": "clusterctl.sdk.local_cluster",
    "Delta": "clusterctl.sdk.replies",
    "Embeddings": "clusterctl.sdk.replies",
    "RankedDocument": "clusterctl.sdk.replies",
    "Ranking": "clusterctl.sdk.replies",
    "LLM": "clusterctl.sdk.llm",
    "ModelInfo": "clusterctl.sdk.replies",
    "Reply": "clusterctl.sdk.replies",
    "RequestError": "llm_engine.spec.errors",
    "Route": "clusterctl.sdk.replies",
    "RouteEvent": "clusterctl.sdk.replies",
    "Sample": "clusterctl.sdk.replies",
    "SamplingParams": "llm_engine.text.request",
    "StartError": "llm_engine.spec.errors",
    "StructuredOutputs": "llm_engine.text.request",
    "TokenLogprob": "clusterctl.sdk.replies",
    "ToolCall": "clusterctl.sdk.replies",
    "Usage": "clusterctl.sdk.replies",
    "UsageError": "clusterctl.errors",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'clusterctl' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
