"""These modules keep the pools of workers running, and resize them."""
