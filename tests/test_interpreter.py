"""BF16 in Triton's interpreter, as vLLM's own kernels use it on our CPU platform."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.cpu


@triton.jit
def elementwise(x_ptr, y_ptr, out_ptr):
    at = tl.arange(0, 64)
    x, y = tl.load(x_ptr + at), tl.load(y_ptr + at)
    tl.store(out_ptr + at, x + y)
    tl.store(out_ptr + 64 + at, x * y)
    tl.store(out_ptr + 128 + at, -x)
    tl.store(out_ptr + 192 + at, tl.where(x < y, x, y))


def test_bf16_values_are_numbers_and_not_bit_patterns():
    x, y = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = x.new_empty(4, 64)
    elementwise[(1,)](x, y, out)
    assert out.equal(torch.stack((x + y, x * y, -x, torch.minimum(x, y))))
