"""The HTTP server. `operations` lists its routes. Each API has a folder, and what they share lies beside those."""
