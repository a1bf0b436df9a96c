"""The gRPC front serves `clusterctl.v1`, health checks and reflection."""
