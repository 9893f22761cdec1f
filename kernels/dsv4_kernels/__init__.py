"""DeepSeek-V4's ops, each as a PyTorch reference and a portable Triton kernel.

The package needs only torch and Triton. `dsv4_kernels.ops` lists the ops.
"""
