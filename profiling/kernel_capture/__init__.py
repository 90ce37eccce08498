"""From torch.profiler's trace to a table of kernels."""
