"""Our cache writers against vLLM's own, byte for byte."""

from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels import rope
from dsv4_kernels.cases import DECODE, Draw, Scene, attention
from dsv4_kernels.cases.case import differences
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


@pytest.mark.parametrize(("ratio", "width"), [(4, 512), (128, 512), (4, 128)])
def test_compressed_rows_equal_the_triton_writer(device, ratio, width):
    """From the same state. Its sums run in another order, which the case allows for."""
    from vllm.models.deepseek_v4.common.ops import fused_compress_quant_cache

    scenes = [Scene(Draw(device), DECODE) for _ in range(2)]
    ours, theirs = (attention.compress(scene, ratio, width) for scene in scenes)
    OPS["compress"].on(detect(device))(*ours.args)
    _, weights, _, angles, state, cache = theirs.args
    state.data.copy_(ours.args[4].data)
    fused_compress_quant_cache.compress_norm_rope_store_triton(
        state_cache=state.data, num_actual=scenes[1].tokens, positions=scenes[1].positions,
        token_to_req_indices=scenes[1].owners.int(), slot_mapping=state.slots,
        block_table=state.table, block_size=state.rows, state_width=state.data.shape[2] // 2,
        cos_sin_cache=angles, kv_cache=cache.data, pdl_kwargs={}, head_dim=width, rope_head_dim=64,
        k_cache_metadata=SimpleNamespace(slot_mapping=cache.slots // ratio),
        compress_ratio=ratio, overlap=ratio == 4, use_fp4_cache=False, fp8_scale=None,
        rms_norm_weight=weights.norm, rms_norm_eps=weights.eps,
        **(
            {"quant_block": 64, "token_stride": 576, "scale_dim": 8}
            if width == 512
            else {"quant_block": 128, "token_stride": 128, "scale_dim": 4}
        ),
    )  # fmt: skip
    assert not differences(ours.observe(None), theirs.observe(None))
