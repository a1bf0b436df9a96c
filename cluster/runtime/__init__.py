"""Start or join Ray, and define its actors and their placement."""
