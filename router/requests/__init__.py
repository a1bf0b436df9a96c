"""These modules admit a request and carry it from its front to its end."""
