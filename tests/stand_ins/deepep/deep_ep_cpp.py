"""Stands in for ROCm DeepEP's compiled module."""

AITER_MOE = False
