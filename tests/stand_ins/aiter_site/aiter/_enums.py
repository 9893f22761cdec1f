"""The enumerations that vLLM passes by number."""

import enum

QuantType = enum.IntEnum(
    "QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0
)
ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu", start=-1)
