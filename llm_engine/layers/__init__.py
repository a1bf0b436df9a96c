"""One folder for each kind of layer. Nothing lists them: `graph` and the backends find each by its folder.

`spec.py` describes the weights, the sharding and the cache, and imports no torch. `torch.py` is the reference, `cpu.py`
lists the kernels of the tuned path, and `cuda.py` launches those of a GPU, if the kind has any.
"""
