"""What runs in a frontend process: the HTTP and gRPC servers, and the stream of each request."""
