"""Run a file in OpenAI's batch format on a cluster, for `clusterctl batch`."""
