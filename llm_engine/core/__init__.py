"""The core of the engine schedules sequences and runs each step on a model."""
