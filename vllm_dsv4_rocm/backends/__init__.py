"""The implementations that can serve an op, each in a module with one `Backend` record.

The flags are made from these records, so the modules import torch only inside functions.
"""

from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.backends.flydsl import FLYDSL
from vllm_dsv4_rocm.backends.reference import REFERENCE
from vllm_dsv4_rocm.backends.triton import TRITON

BACKENDS = {backend.name: backend for backend in (TRITON, REFERENCE, FLYDSL, AITER)}
