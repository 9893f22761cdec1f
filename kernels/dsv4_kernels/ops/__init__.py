"""One op in each module: its PyTorch reference, its Triton kernels and their launcher."""
