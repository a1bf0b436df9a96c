"""The built-in connectors, a folder for each store, and the parts that they share."""
