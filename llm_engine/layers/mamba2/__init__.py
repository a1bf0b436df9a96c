"""The state-space layer of Granite 4.0 and Nemotron-H."""
