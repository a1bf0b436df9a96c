"""The hosts that workers are placed on."""
