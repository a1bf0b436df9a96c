"""The choice of workers for a request, from its objectives and their measured costs. It does no I/O."""
