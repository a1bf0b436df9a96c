"""Each backend walks a decoder's graph once, and gives a model that the runner can step."""
