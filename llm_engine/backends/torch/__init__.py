"""The decoder in plain torch, on any device, with its weights and its KV pool."""
