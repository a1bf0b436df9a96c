"""Starts, places and supervises the processes. The only package that imports Ray."""
