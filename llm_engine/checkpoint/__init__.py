"""These modules find a checkpoint's files and read them."""
