"""These modules start or join Ray, and define its actors and their placement."""
