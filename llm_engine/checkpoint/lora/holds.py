"""An adapter's files stay in a host's disk cache while any process holds them, and go when the last one lets go."""

from collections.abc import Iterable, KeysView
from contextlib import suppress
from typing import BinaryIO

from llm_engine.checkpoint.lora.content import hold_adapter
from llm_engine.disk_cache import cached_path, remove_unless_held


class AdapterHolds:
    """One process's holds on adapters."""

    def __init__(self) -> None:
        self._files: dict[str, BinaryIO | None] = {}  # by id; None if this host lacks the adapter

    @property
    def ids(self) -> KeysView[str]:
        return self._files.keys()

    def hold(self, adapter_id: str) -> bool:
        """Hold the adapter's present copy, which may have been stored anew. Tell whether there is one."""
        earlier = self._files.get(adapter_id)
        try:
            self._files[adapter_id] = hold_adapter(adapter_id)
        except FileNotFoundError:
            self._files[adapter_id] = None
        if earlier:
            earlier.close()
        return self._files[adapter_id] is not None

    def release(self, adapter_ids: Iterable[str]) -> None:
        """Let go of these adapters. Remove the copy and the packed forms of each that no other process holds."""
        for adapter_id in adapter_ids:
            if file := self._files.pop(adapter_id):
                file.close()
            with suppress(OSError):  # Another process has removed it, or it is another user's.
                if remove_unless_held(cached_path(f"adapters/{adapter_id}")):
                    packed = cached_path(f"adapters/{adapter_id}-packed-*")
                    for path in packed.parent.glob(packed.name):
                        path.unlink(missing_ok=True)

    def close(self) -> None:
        """Let go of all adapters, and leave their files for the next start."""
        for file in filter(None, self._files.values()):
            file.close()
        self._files.clear()
