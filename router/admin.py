"""The router makes these calls to whoever runs the cluster's processes."""

from typing import Any, Protocol


class Admin(Protocol):
    async def status(self) -> dict[str, Any]:
        """The whole of `clusterctl status --json`."""

    async def drain(self, worker_id: str) -> None:
        """Empty a worker and have it replaced. Raises ValueError, with a line for the user, if that cannot be."""

    async def drain_node(self, node: str) -> list[str]:
        """Empty a node for good, and name the workers that it had. Raises ValueError likewise."""

    async def scale(self, prefill: int | None, decode: int | None) -> dict[str, int]:
        """Resize the pools, and return the size of each. None keeps a size. Raises ValueError likewise."""

    async def add_adapter(self, name: str, source: str) -> dict[str, Any]:
        """Serve a LoRA adapter on every frontend, and return its fields. Raises ValueError likewise."""

    async def remove_adapter(self, name: str) -> None:
        """Take an adapter's name off every frontend. Raises ValueError likewise."""
