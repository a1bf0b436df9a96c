"""`clusterctl bench`: load for any OpenAI-compatible server, and what it shows."""
