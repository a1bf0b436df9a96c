"""The decoder on a GPU: Triton kernels between cuBLAS products, replayed as CUDA graphs."""
