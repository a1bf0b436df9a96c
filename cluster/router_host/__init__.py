"""The router's processes, and the supervisor's side of them."""
