"""These modules plan KV transfers, and keep track of the stores and the pinned prefixes."""
