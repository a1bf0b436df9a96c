"""These modules divide work among cores, and a model among tensor-parallel ranks."""
