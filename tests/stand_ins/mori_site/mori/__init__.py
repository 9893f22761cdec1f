"""A stand-in for MoRI's EPv1 on one node, over gloo, as vLLM's classes call it."""

from mori import ops, shmem

__all__ = ["ops", "shmem"]
