"""Search for the goodput of clusters larger than this machine, with the real router over simulated workers."""
