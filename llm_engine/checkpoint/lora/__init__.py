"""LoRA adapters are found, read from PEFT's files, and kept in the disk cache under the hash of their content."""
