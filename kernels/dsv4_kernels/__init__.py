"""DeepSeek-V4's ops, each as a PyTorch reference and a portable Triton kernel.

The package imports only torch and Triton. `dsv4_kernels.registry` lists the ops.
"""
