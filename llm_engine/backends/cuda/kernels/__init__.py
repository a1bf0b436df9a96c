"""The Triton kernels of the GPU path, one file for each job.

Each file has a kernel and the function that launches it on torch tensors. No kernel adds with atomics, and none is
tuned at run time, so each sum has a fixed order. With `TRITON_INTERPRET=1` they run on CPU tensors.
"""
