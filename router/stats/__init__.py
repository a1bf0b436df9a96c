"""The router's measurements, for `status`, the metrics and the autoscaler."""
