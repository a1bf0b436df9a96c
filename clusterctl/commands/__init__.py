"""Each command has a module here, which imports what is slow to import only when the command runs."""
