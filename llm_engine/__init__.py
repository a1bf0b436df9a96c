"""One model on one set of devices. Knows nothing of Ray, gRPC or the store."""
