"""A FlyDSL backend that is always available, and whose kernel does nothing."""

import dataclasses

from vllm_dsv4_rocm.backends.flydsl import FLYDSL

IDLE_FLYDSL = dataclasses.replace(
    FLYDSL, unavailable=lambda *_: None, ops=lambda *_: {"kv_insert": lambda *_: None}
)
