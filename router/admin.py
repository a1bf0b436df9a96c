"""What the router asks of whoever runs the cluster's processes."""

from typing import Any, Protocol


class Admin(Protocol):
    async def status(self) -> dict[str, Any]:
        """The whole of `clusterctl status --json`."""

    async def drain(self, worker_id: str) -> None:
        """Empty a worker and have it replaced. Raises ValueError, with a line for the user, if that cannot be."""
