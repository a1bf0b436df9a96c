"""The tuned CPU path: kernels compiled for the host."""
