"""A stand-in for MoRI's EPv1 on one node, over gloo, as vLLM's classes call it.

It follows the amd-mori wheel of the version below, which vLLM's image has. `make check-mori`
compares the two. Which rows arrive is from that wheel's kernels, which no check runs.
"""

from mori import ops, shmem

__version__ = "1.2.4"
__all__ = ["ops", "shmem"]
