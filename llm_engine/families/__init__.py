"""The families that our own decoder runs, and how a config of each becomes a `Decoder`."""
