"""From a user's request to tokens, and from tokens back to text. Imports no torch."""
