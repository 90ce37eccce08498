"""Each operation in plain PyTorch, with its Triton kernel beside it in a `*_triton` file, and the self-check."""
