"""Keep the pools of workers running, and resize them."""
