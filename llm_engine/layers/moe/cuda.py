"""A mixture of experts on a GPU: the reference, on fused products. The host waits once for the routing."""

from llm_engine.layers.moe.torch import run as run

OPTIONS = {"shared_size", "module", "router_name", "projections"}
GRAPH_OBSTACLE = "A mixture of experts runs without CUDA graphs, with separate products for each expert."
