"""What runs in the routing process: admission, the routing policy, each request's lifecycle, and the ledgers."""
