"""The built-in connectors, and the parts that they share."""
