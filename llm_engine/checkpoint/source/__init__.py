"""Find a checkpoint's files: on the disk, in the hub's cache, or by downloading them."""
