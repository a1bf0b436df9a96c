"""Quantised weights in memory, and the quantiser of `--quantization`."""
