"""How the rows of the gate and of the up projection were shuffled."""

import enum


class GateMode(enum.Enum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"
