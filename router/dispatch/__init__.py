"""The life of a request behind the fronts: admission, choice of workers, hand-off and migration."""
