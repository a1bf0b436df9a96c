"""Put any OpenAI-compatible server under load for `clusterctl bench`, and report how it did."""
