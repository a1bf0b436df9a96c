"""llama.cpp keeps a model's tower in a file of its own, which it calls the projector, or `mmproj`."""
