"""The plain records and pure functions that every process shares. It imports no tensor library."""
