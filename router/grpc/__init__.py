"""The gRPC front: the services of `clusterctl.v1`, health and reflection."""
