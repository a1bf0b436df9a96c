"""These modules measure the router, for `status`, the metrics and the autoscaler."""
