"""Disaggregated prefill/decode serving for Hugging Face models."""
