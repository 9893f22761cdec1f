"""vLLM's MXFP4 indexer as our attention layer drives it, over a stand-in for AITER."""

import dataclasses
import types

import torch

from dsv4_kernels.batch import Batch, Request, Run, prefill_run
from dsv4_kernels.cases import Rng
from tests.emulated import on
from tests.models.aiter.deployment import CPU, deployment


def small_indexer(checked=None):
    """With a few blocks of each cache, and every weight at one."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_dsv4_rocm.models.layers.aiter.mxfp4_indexer import Mxfp4Indexer

    config, spec, runtime = checked or deployment()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        layer = Mxfp4Indexer(config, spec, runtime, 4, "layers.0.attn.indexer")
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    layer.k_cache.kv_cache = torch.full((3, 64, 68), 120, dtype=torch.uint8)
    layer.compressor.state_cache.kv_cache = torch.full((3, 4, 512), 5.0)
    return config, layer


@on("gfx950")
def test_the_heads_weights_never_reach_the_split_k_product():
    from aiter._gpu import CALLS

    x = Rng(CPU).normal(200, 256)
    weights = small_indexer()[1].weights_proj(x)
    assert not CALLS, CALLS
    torch.testing.assert_close(weights, x.float().sum(1, keepdim=True).expand(-1, 16).bfloat16())


@on("gfx950")
def test_a_warm_up_step_runs_every_kernel_and_writes_nothing():
    from aiter._gpu import CALLS
    from vllm.forward_context import create_forward_context, override_forward_context

    from vllm_dsv4_rocm.models.layers.metadata import WindowMetadata

    (config, layer), rng = small_indexer(), Rng(CPU)
    rotary = types.SimpleNamespace(cos_sin_cache=rng.floats(4, 64))
    for run in (Run(0, 8, 0), Run(0, 8, 2048), prefill_run([Request(0, 0, 16, 2048)], CPU)):
        CALLS.clear()
        # A token at position 3 would complete a key.
        x, positions = rng.normal(run.stop, 256), torch.full((run.stop,), 3)
        step = {"window": WindowMetadata(None, None, Batch(None, (run,), 128), ())}
        with override_forward_context(create_forward_context(step, config)):
            layer.write_keys(layer.compressor.fused_wkv_wgate(x), positions, rotary, None, step)
            query = layer.query(layer.weights_proj(x), layer.wq_b(x[:, :128])[0], positions, rotary)
            layer.select_rows(query, None, step)
        assert CALLS["k_norm_rope_mxfp4_cache"] == CALLS["paged_mxfp4_mqa_logits"] == 1, CALLS
    assert (layer.k_cache.kv_cache == 120).all()
    assert (layer.compressor.state_cache.kv_cache == 5).all()


@on("gfx950")
def test_lent_indices_outlive_the_other_half_of_a_split_step():
    config, spec, runtime = deployment()
    config.parallel_config.enable_dbo = True
    lender = next(layer for layer in spec.layers if layer.has_indexer)
    borrower = dataclasses.replace(lender, index=spec.num_layers, index_source=lender.index)
    spec = dataclasses.replace(spec, layers=(*spec.layers, borrower))
    layer = small_indexer((config, spec, runtime))[1]
    del layer.indexer_op
    layer.indexer_op = lambda weights, *_: layer.topk_indices_buffer.fill_(len(weights))
    first, second = (layer.select_rows((None, None, torch.ones(n)), None, None) for n in (3, 5))
    assert (first[:3] == 3).all() and (second[:5] == 5).all()
