"""Start, place and supervise a cluster's processes. No other package imports Ray."""
