"""What all of a cluster's processes need: logs, ports and restarts."""
