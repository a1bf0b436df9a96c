"""The plans of KV transfers, the stores' ledgers, and the pinned prefixes."""
