"""Resolve options, a checkpoint and a machine into one `EngineConfig`."""
