"""KV chunks in a store: their keys, their format, the connectors and the ledger.

The names here are public: they are all that a connector needs. Every submodule is internal.
"""

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored, StoreError
from kv_store.spec import StoreSpec

__all__ = ["Connector", "Consume", "Failure", "Fill", "Item", "StoreError", "StoreSpec", "Stored"]
