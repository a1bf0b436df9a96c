"""One module for each command. Each imports what is slow to import only when it runs."""
