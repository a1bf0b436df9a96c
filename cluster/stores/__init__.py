"""Start and supervise the store servers that a cluster owns."""
