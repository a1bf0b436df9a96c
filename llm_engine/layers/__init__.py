"""One folder for each kind of layer."""
