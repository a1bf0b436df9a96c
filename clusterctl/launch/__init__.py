"""Turn options into a running cluster, and record where it can be found."""
