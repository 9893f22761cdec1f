"""Our cache writers against vLLM's own, byte for byte."""

from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels import rope
from dsv4_kernels.cases import RandomBatch, Rng, attention
from dsv4_kernels.cases.case import differences
from dsv4_kernels.cases.random_batch import DECODE
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS


@pytest.mark.gpu
def test_insert_equals_the_compiled_op(device):
    import vllm._custom_ops  # noqa: F401  It loads the compiled ops.

    gpu = detect(device)
    ours, theirs = (
        attention.kv_insert(RandomBatch(Rng(device, gpu.fnuz_window), [(70, 8000)], 3), 16).args
        for _ in range(2)
    )
    OPS["kv_insert"].on(gpu)(*ours)
    q, kv, positions, cos_sin_cache, cache, eps = theirs
    q = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        q.contiguous(),
        kv.contiguous(),
        cache.data.flatten(1),
        cache.slot_mapping,
        positions,
        cos_sin_cache,
        16,
        eps,
        cache.page_size,
    )
    assert int((ours[4].data != cache.data).sum()) == 0
    torch.testing.assert_close(ours[0], q, rtol=2**-7, atol=2**-10)


@pytest.mark.parametrize("fnuz", [False, True], ids=["OCP", "fnuz"])
def test_insert_equals_the_triton_writer(device, fnuz, monkeypatch):
    """vLLM's Triton writer has both formats, and takes rows that are already rotated."""
    from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
    from vllm.platforms import current_platform

    gpu = detect(device)
    if fnuz and device.type == "cuda" and not gpu.fnuz_window:
        pytest.skip("vLLM's fnuz writer compiles only for gfx942")
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", classmethod(lambda _: fnuz))
    dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
    monkeypatch.setattr(type(current_platform), "fp8_dtype", classmethod(lambda _: dtype))
    ours, theirs = (
        attention.kv_insert(RandomBatch(Rng(device, fnuz), [(60, 9)], 1), 0).args for _ in range(2)
    )
    OPS["kv_insert"].on(gpu)(*ours)
    _, kv, positions, cos_sin_cache, cache, _ = theirs
    rows = rope.rotate(kv, positions, cos_sin_cache).bfloat16()
    quantize_and_insert_k_cache(
        rows, cache.data.flatten(1), cache.slot_mapping, cache.page_size, use_fnuz=fnuz
    )
    assert ours[4].data.equal(cache.data)


@pytest.mark.parametrize("kind", [attention.C4, attention.C128, attention.INDEX_KEYS])
def test_compressed_rows_equal_the_triton_writer(device, kind):
    """From the same state. Its sums run in another order, which the case allows for."""
    from vllm.models.deepseek_v4.common.ops import fused_compress_quant_cache

    ratio, width = kind.ratio, kind.head_dim
    steps = [RandomBatch(Rng(device), DECODE) for _ in range(2)]
    ours, theirs = (attention.compress(step, kind) for step in steps)
    OPS["compress"].on(detect(device))(*ours.args)
    _, weights, _, cos_sin_cache, state, cache = theirs.args
    state.data.copy_(ours.args[4].data)
    fused_compress_quant_cache.compress_norm_rope_store_triton(
        state_cache=state.data,
        num_actual=steps[1].num_tokens,
        positions=steps[1].positions,
        token_to_req_indices=steps[1].token_to_request.int(),
        slot_mapping=state.slot_mapping,
        block_table=state.block_table,
        block_size=state.page_size,
        state_width=state.data.shape[2] // 2,
        cos_sin_cache=cos_sin_cache,
        kv_cache=cache.data,
        pdl_kwargs={},
        head_dim=width,
        rope_head_dim=64,
        k_cache_metadata=SimpleNamespace(slot_mapping=cache.slot_mapping // ratio),
        compress_ratio=ratio,
        overlap=kind.overlap,
        use_fp4_cache=False,
        fp8_scale=None,
        rms_norm_weight=weights.norm,
        rms_norm_eps=weights.eps,
        **(
            {"quant_block": 64, "token_stride": 576, "scale_dim": 8}
            if width == 512
            else {"quant_block": 128, "token_stride": 128, "scale_dim": 4}
        ),
    )
    assert not differences(ours.observe(None), theirs.observe(None))
