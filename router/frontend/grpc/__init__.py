"""The gRPC frontend serves `clusterctl.v1`, health checks and reflection."""
