"""The MLP on a GPU: the reference, on fused products."""

from llm_engine.layers.mlp.torch import run as run

OPTIONS = {"doubled", "fused", "module", "projections"}
GRAPH_OBSTACLE = None
