"""The prefill job, which computes a prompt and publishes its KV."""
