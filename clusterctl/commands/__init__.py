"""One module for each command, which imports what is slow to import only when the command runs."""
