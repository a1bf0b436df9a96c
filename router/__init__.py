"""The router serves the frontends, and takes each request through its workers."""
