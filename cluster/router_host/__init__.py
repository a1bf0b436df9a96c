"""These modules run the router in a process of its own."""
