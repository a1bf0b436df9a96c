"""This package holds the link between the router and one worker, and the messages that travel on it."""
