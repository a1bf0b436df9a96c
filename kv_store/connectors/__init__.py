"""This package holds the built-in connectors and the parts that they share."""
