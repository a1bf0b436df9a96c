"""The models that a cluster serves: their deployments, their names and their adapters."""
