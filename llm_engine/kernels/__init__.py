"""The tuned CPU path. A kernel here is a Python function that, when called, emits the code that it describes."""
