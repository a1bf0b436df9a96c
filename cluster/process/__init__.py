"""These modules hold what all of a cluster's processes need: calls, logs, ports and restarts."""
