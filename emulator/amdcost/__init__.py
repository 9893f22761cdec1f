"""A model of how fast the hot loops of a decode step can run on an AMD GPU.

The emulator runs a few workgroups of each launch, which gives exact counts of instructions and
of LDS bank conflicts. `model` turns those into cycles. Nothing here is a measurement of time.
"""

from amdcost.survey import Loop, survey

__all__ = ["Loop", "survey"]
