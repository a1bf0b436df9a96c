"""This package holds the gRPC interface of clusterctl, and its generated stubs."""
