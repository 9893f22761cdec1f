"""The names that AITER gives PyTorch's narrow types."""

import torch

fp8_e8m0 = torch.float8_e8m0fnu
