"""One folder for each kind of layer, with its spec and its code for each backend. docs/layers.md has the rules."""
