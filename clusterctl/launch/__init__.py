"""These modules turn options into a running cluster, and record where it can be found."""
