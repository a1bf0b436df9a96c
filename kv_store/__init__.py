"""KV chunks in a store: keys, format, connectors and the ledger."""
