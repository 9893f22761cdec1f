"""Every FP8 code and the extreme scales, through each way of converting them."""

import pytest
import torch
import triton
import triton.language as tl

from dsv4_kernels import kv_cache, quant
from dsv4_kernels.cases import Case, RandomBatch, check, indexer
from dsv4_kernels.device import adapt, detect
from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.registry import OPS

FINITE = [code for code in range(256) if code & 0x7F != 0x7F]


@pytest.fixture(params=[False, True], ids=["integers", "casts"])
def casts(request, device):
    if not detect(device).fp8_casts and request.param and device.type == "cuda":
        pytest.skip("this GPU has no OCP conversions")
    return request.param


@triton.jit
def dequantize(codes_ptr, single_ptr, half_ptr, CASTS: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(single_ptr + at, quant.fp8_to_fp32(tl.load(codes_ptr + at), CASTS))
    tl.store(half_ptr + at, quant.fp8_to_fp16(tl.load(codes_ptr + at), CASTS))


@triton.jit
def encode(x_ptr, codes_ptr, exponents_ptr, FNUZ: tl.constexpr, CASTS: tl.constexpr):
    row = tl.arange(0, 128)
    at = row[:, None] * 64 + tl.arange(0, 64)[None, :]
    codes, exponents = quant.quantize_fp8_tile(tl.load(x_ptr + at), FNUZ, CASTS)
    tl.store(codes_ptr + at, codes)
    tl.store(exponents_ptr + row, exponents)


def test_every_code_dequantizes_exactly(casts, device):
    codes = torch.arange(256, device=device).to(torch.uint8)
    single, half = (torch.empty(256, dtype=t, device=device) for t in (torch.float32, torch.half))
    dequantize[(1,)](codes, single, half, casts)
    expected = codes.view(torch.float8_e4m3fn).float()[FINITE]
    assert single[FINITE].equal(expected) and half[FINITE].float().equal(expected)


@pytest.mark.parametrize("fnuz", [False, True], ids=["OCP", "fnuz"])
def test_every_bf16_in_range_rounds_as_torch_does(casts, fnuz, device):
    """Down to values that round to zero, whose sign fnuz must drop."""
    sizes = (
        torch.arange(0x43E0 - 64 * 63 + 1, 0x43E0 + 1, device=device).short().view(torch.bfloat16)
    )
    x = torch.nn.functional.pad(torch.cat((sizes, -sizes)).view(128, 63), (0, 1), value=448).float()
    expected = quant.quantize_fp8(x, fnuz)
    codes, exponents = map(torch.empty_like, expected)
    encode[(1,)](x, codes, exponents, fnuz, casts)
    assert codes.equal(expected[0]) and exponents.equal(expected[1])
    assert set(codes.flatten().tolist()) == set(FINITE) - ({0x80} if fnuz else set())


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950"])
def test_an_index_key_with_a_negative_zero_scores_right(architecture, device):
    def make(rng):
        call = indexer.index_logits(RandomBatch(rng, [(40, 1)]), 64)
        keys, key = call.args[1], torch.tensor([[100, -1e-5] * 64], device=device)
        slot = keys.block_table[0, :1].long() * keys.page_size
        kv_cache.write_rows(keys, slot, key)
        assert keys.data[keys.block_table[0, 0], 0, 1] == 0x80
        return call

    op = OPS["index_logits"].on(adapt(AMD_GPUS[architecture], device))
    assert not check(Case("index_logits", "", make), op, device)
