"""Name the workers. No two in a cluster have one name, whichever models they serve."""

from itertools import count

from router.settings import Role


class WorkerNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, role: Role) -> str:
        """Return the free name with the lowest number, such as decode-0."""
        name = next(name for index in count() if (name := f"{role}-{index}") not in self._taken)
        self._taken.add(name)
        return name

    def release(self, name: str) -> None:
        self._taken.discard(name)
