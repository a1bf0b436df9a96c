"""These modules start and supervise the store servers that a cluster owns."""
