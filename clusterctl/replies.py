"""Programs may import the records of a reply from here, as well as from `clusterctl`."""

from clusterctl.sdk.replies import (
    Delta,
    ModelInfo,
    Reply,
    Route,
    RouteEvent,
    Sample,
    TokenLogprob,
    ToolCall,
    Usage,
    join_deltas,
)

__all__ = [
    "Delta",
    "ModelInfo",
    "Reply",
    "Route",
    "RouteEvent",
    "Sample",
    "TokenLogprob",
    "ToolCall",
    "Usage",
    "join_deltas",
]
