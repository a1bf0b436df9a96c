"""This package starts, places and supervises a cluster's processes. It is the only one that imports Ray."""
