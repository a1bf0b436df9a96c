"""These modules admit a request and take it from its front to its end."""
