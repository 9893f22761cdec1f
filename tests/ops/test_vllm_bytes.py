"""Our cache writers against vLLM's own, byte for byte."""

import pytest
import torch

from dsv4_kernels import rope
from dsv4_kernels.cases import Draw, Scene, attention
from dsv4_kernels.device import detect
from dsv4_kernels.ops import OPS


@pytest.mark.gpu
def test_insert_equals_the_compiled_op(device):
    import vllm._custom_ops  # noqa: F401  It loads the compiled ops.

    target = detect(device)
    ours, theirs = (
        attention.kv_insert(Scene(Draw(device, target.fnuz_window), [(70, 8000)], 3), 16).args
        for _ in range(2)
    )
    OPS["kv_insert"].on(target)(*ours)
    q, kv, positions, angles, cache, eps = theirs
    q = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        q.contiguous(), kv.contiguous(), cache.data.flatten(1), cache.slots, positions, angles,
        16, eps, cache.rows,
    )  # fmt: skip
    assert int((ours[4].data != cache.data).sum()) == 0
    torch.testing.assert_close(ours[0], q, rtol=2**-7, atol=2**-10)


@pytest.mark.parametrize("fnuz", [False, True], ids=["OCP", "fnuz"])
def test_insert_equals_the_triton_writer(device, fnuz, monkeypatch):
    """vLLM's Triton writer has both dialects, and takes rows that are already rotated."""
    from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
    from vllm.platforms import current_platform

    target = detect(device)
    if fnuz and device.type == "cuda" and not target.fnuz_window:
        pytest.skip("vLLM's fnuz writer compiles only for gfx942")
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", classmethod(lambda _: fnuz))
    dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    monkeypatch.setattr(type(current_platform), "fp8_dtype", classmethod(lambda _: dtype))
    ours, theirs = (
        attention.kv_insert(Scene(Draw(device, fnuz), [(60, 9)], 1), 0).args for _ in range(2)
    )
    OPS["kv_insert"].on(target)(*ours)
    _, kv, positions, angles, cache, _ = theirs
    rows = rope.rotate(kv, positions, angles).bfloat16()
    quantize_and_insert_k_cache(rows, cache.data.flatten(1), cache.slots, cache.rows, use_fnuz=fnuz)
    assert ours[4].data.equal(cache.data)
