"""A small language over LLVM IR, and its compiler. It knows nothing of models."""
