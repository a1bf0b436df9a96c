"""The kernels of the tuned CPU path. Each is a Python function that emits code when it is called."""
