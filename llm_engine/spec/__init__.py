"""Plain records and pure functions that every process shares. Imports no tensor library."""
