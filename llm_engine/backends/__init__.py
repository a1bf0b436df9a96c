"""These modules build a model that the runner can step: compiled for the CPU, or in torch."""
