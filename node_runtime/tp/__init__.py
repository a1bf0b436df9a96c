"""A tensor-parallel worker has several ranks. Rank 0 leads: it alone schedules, samples and talks to the router."""
