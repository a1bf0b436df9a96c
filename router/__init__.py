"""The router serves the fronts, and takes each request through its workers."""
