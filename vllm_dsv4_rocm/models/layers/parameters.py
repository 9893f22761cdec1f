"""Parameters that belong to no vLLM layer."""

import torch
from torch import nn


def parameter(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


class NormWeight(nn.Module):
    """The weight of an RMSNorm that some op applies along with other work."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width, dtype=torch.bfloat16)
