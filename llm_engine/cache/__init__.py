"""Which blocks of the KV pool hold what. Bookkeeping only: no tensors, no I/O."""
