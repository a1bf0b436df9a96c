"""The engine runs one model on one set of devices. It knows nothing of Ray, gRPC or the store."""
