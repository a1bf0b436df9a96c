"""New weights for a model that is loaded: where they come from, what their names mean, and the checks on them."""
