"""The console at `/`: its static files, and the state that they show."""
