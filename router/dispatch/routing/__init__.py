"""These modules know the workers, and choose those that serve a request."""
