"""The stream between the router and one worker, and what travels on it."""
