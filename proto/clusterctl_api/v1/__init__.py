"""This is version 1 of the gRPC interface, the protobuf package `clusterctl.v1`."""
