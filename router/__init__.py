"""The fronts, and the life of a request."""
