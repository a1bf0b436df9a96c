"""From a checkpoint to a model that the runner can step."""
