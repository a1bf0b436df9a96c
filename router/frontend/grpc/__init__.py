"""The gRPC server, with `clusterctl.v1`, health checks and reflection."""
