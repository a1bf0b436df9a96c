"""These modules resolve options, a checkpoint and a machine into one `EngineConfig`."""
