"""V4.1 as AMD assembly, under vLLM's ROCm platform."""

import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from dsv4_kernels.cases.mhc import delayed_mhc_step
from dsv4_kernels.cases.rng import Rng
from dsv4_kernels.device import detect
from dsv4_kernels.ops import mhc
from tests import emulated
from tests.models.test_construction import as_only_rank, build, configure
from tests.models.v41.conftest import golden  # noqa: F401
from tests.models.v41.oracle import assert_passes
from vllm_dsv4_rocm.checkpoint import tiny

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("num_tokens", [1, 7, 28])
@emulated.on("gfx942", "gfx950")
def test_mixes_beside_a_sublayer_have_the_same_bits(num_tokens):
    gpu, rng = detect(torch.device("cuda", 0)), Rng(torch.device("cpu"))
    _, residual, pre_mix, weights = delayed_mhc_step(rng, num_tokens, 640).args
    # The case's own values lie on a grid, where no order of sums could show.
    y, mixes = rng.normal(num_tokens, 640), (rng.floats(*mix.shape) for mix in residual[1:])
    flow = y, mhc.Residual(rng.normal(*residual.states.shape), *mixes), pre_mix
    x, states = mhc.mhc_input_triton(gpu, *flow, weights.norm, weights.norm_eps)
    torch.testing.assert_close(
        (x, *mhc.mhc_mixes_triton(gpu, states, weights)),
        mhc.delayed_mhc_step_triton(gpu, *flow, weights),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("replays", [False, True])
@emulated.on("gfx942")
def test_cache_names_and_specs_equal_those_of_vllms_rocm_class(replays):
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    from vllm_dsv4_rocm.compat import vllm_v41
    from vllm_dsv4_rocm.models.v41.target import DeepseekV41ForCausalLM

    def caches(cls):
        config = configure(folder, kv_cache_dtype="fp8", block_size=128, swa_bounded_replay=replays)
        config.engram_config.cpu_offload = False
        rank = as_only_rank(config, Path(tempfile.mkdtemp(dir=folder), "store"))
        with rank, vllm_v41.without_images(config.model_config):
            build(cls, config, "meta")
        specs = {
            name.removeprefix("language_model."): layer.get_kv_cache_config(config)
            for name, layer in config.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase)
        }
        return [(name, dataclasses.asdict(own.spec)) for name, own in specs.items() if own]

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, VLLM_DSV4_ROCM_SELF_CHECK="0"),
        # These hold no cache, and need compiled code that the emulated machine lacks.
        mock.patch("vllm.models.deepseek_v41.amd.model.supports_mhc_seam", return_value=False),
        mock.patch("vllm.models.deepseek_v4.amd.model.SiluAndMulWithClamp", torch.nn.Identity),
    ):
        tiny.write(Path(folder), tiny.config(model="v4.1"))
        ours = caches(DeepseekV41ForCausalLM)
        theirs = caches(vllm_v41.deepseek_v41.DeepseekV41ForCausalLM)
    assert len(ours) == 10 and ours == theirs


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "streams", "env"),
    [
        ("gfx942", "0", {}),
        ("gfx942", "1", emulated.WITH_AITER),
        ("gfx950", "1", emulated.WITH_AITER),
    ],
    ids=["gfx942", "gfx942 with AITER", "gfx950 with AITER"],
)
def test_the_golden_values_under_graphs(golden, architecture, streams, env):  # noqa: F811
    assert_passes(
        golden("odd"),
        "odd",
        True,
        emulate=architecture,
        timeout=3600,
        env={"VLLM_DSV4_ROCM_MULTI_STREAM": streams} | env,
        enforce_eager=False,
        # Emulating every size of batch takes 45 minutes. V4's engines run that warm-up.
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [18]},
    )
