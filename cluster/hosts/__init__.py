"""These modules prepare each host that workers are placed on."""
