"""This package holds what prefill and decode share on a worker: the link, the step loop and KV transfer."""
