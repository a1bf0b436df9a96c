"""Read safetensors and PyTorch files, quantised or not."""
