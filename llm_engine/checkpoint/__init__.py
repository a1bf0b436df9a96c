"""Find a checkpoint's files and read them."""
