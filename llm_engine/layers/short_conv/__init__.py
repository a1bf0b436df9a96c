"""The gated short convolution of LFM2."""
