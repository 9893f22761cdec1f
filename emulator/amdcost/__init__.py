"""A model of how long the launches of a decode step take on an AMD GPU.

The emulator runs some workgroups of each launch, which gives exact counts of instructions, bytes
and LDS bank conflicts. `schedule` turns those into microseconds. Nothing here is a measurement.
"""

from amdcost.survey import Call, survey

__all__ = ["Call", "survey"]
