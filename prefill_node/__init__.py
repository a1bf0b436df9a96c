"""The prefill job."""
