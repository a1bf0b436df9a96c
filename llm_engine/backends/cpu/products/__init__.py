"""Matrix products on packed weights: floats, quantised formats and LoRA adapters."""
