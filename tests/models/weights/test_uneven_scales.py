"""A layer whose scales span too much for FP8 keeps 16 bits, from its load and after updates."""

import dataclasses

import pytest
import torch

from dsv4_kernels.device import adapt
from dsv4_kernels.gpus import AMD_GPUS, INTERPRETER
from dsv4_kernels.ops.experts import experts_reference
from dsv4_kernels.registry import OPS, Ops
from tests.models.weights.common import config_of, tensors_of
from tests.models.weights.test_updates import _with_a_derived_matrix, updating  # noqa: F401
from vllm_dsv4_rocm.errors import SetupError

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("construction")]

EXPERT = "layers.1.ffn.experts.0"
LONG = 1025


@pytest.fixture(autouse=True)
def _as_on_instinct(monkeypatch):
    monkeypatch.setenv("VLLM_DSV4_ROCM_FP8_ACTIVATIONS", "1")


def spread(scales, span):
    """Each row's first scale becomes 2**span times its smallest other one."""
    exponents = scales.float().log2()
    exponents[:, 0] = exponents[:, 1:].amin(1) + span
    return exponents.exp2().to(scales.dtype)


def experts_of(model, layer=1):
    routed = model.model.layers[layer].ffn.experts.routed_experts
    return routed.quant_method.expert_weights(routed)


def test_a_long_step_on_gfx942_multiplies_every_group(loaded):
    from vllm_dsv4_rocm.models.layers.modular_experts import run_experts

    tensors = tensors_of(config_of())
    for name in (f"{EXPERT}.w1.scale", f"{EXPERT}.w3.scale"):
        tensors[name] = spread(tensors[name], 15)
    model, _ = loaded("target", config_of(), tensors)
    gpu, weights = adapt(AMD_GPUS["gfx942"], torch.device("cpu")), experts_of(model)
    ops = Ops({name: op.on(gpu) for name, op in OPS.items()})
    runtime = dataclasses.replace(model.runtime, gpu=gpu, ops=ops)
    x = torch.randn(LONG, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[:, :32] = 0
    ids = torch.full((LONG, 3), -1, dtype=torch.int32)
    ids[:8, 0] = 0
    wanted = experts_reference(x[:8], ids[:8], weights)[:, 0].float()

    def error(weights):
        return (run_experts(runtime, x, ids, weights)[:8, 0] - wanted).norm() / wanted.norm()

    assert error(weights) < 0.01 and error(weights._replace(has_even_scales=True)) > 0.5


@pytest.mark.parametrize("kind", ["fp4", "fp8"])
@pytest.mark.parametrize("matrix", ["w1", "w2"])
def test_each_update_is_checked_and_only_that_layer_changes(kind, matrix, loaded):
    content, name = config_of(kind=kind), f"{EXPERT}.{matrix}.scale"
    tensors = tensors_of(content)
    model, config = loaded("target", content, tensors)
    for span in (11, 10):
        with updating(model, config):
            model.load_weights([(name, spread(tensors[name], span))])
        assert [experts_of(model, i).has_even_scales for i in (0, 1)] == [True, span == 10]


@pytest.mark.parametrize("span", [10, 11])
def test_a_linear_is_checked_too(span, loaded, monkeypatch):
    for name in ("min_fp8_outputs", "min_fp8_inputs"):
        monkeypatch.setitem(vars(INTERPRETER.tiles.thresholds), name, 128)
    tensors, name = tensors_of(config_of()), "layers.0.attn.wo_b.scale"
    model, _ = loaded("target", config_of(), tensors | {name: spread(tensors[name], span)})
    wo_b, x = model.model.layers[0].attn.wo_b, torch.randn(LONG, 256).bfloat16()
    in_16_bits = OPS["linear"].reference(x, wo_b.quant_method.weight(wo_b))
    assert torch.equal(wo_b(x), in_16_bits) == (span == 11)


def test_graphs_that_would_go_on_rounding_fail_the_update(loaded):
    from vllm.config import CUDAGraphMode

    tensors, name = tensors_of(config_of()), f"{EXPERT}.w1.scale"
    model, config = loaded("target", config_of(), tensors)
    graphs = config.compilation_config
    graphs.cudagraph_mode, graphs.max_cudagraph_capture_size = CUDAGraphMode.PIECEWISE, 2048
    with pytest.raises(SetupError, match="captured graphs"), updating(model, config):
        model.load_weights([(name, spread(tensors[name], 11))])


def test_dummy_weights_take_the_path_of_real_ones(loaded):
    model, _ = loaded("target", config_of(kind="fp8", hidden_size=4096), None, load_format="dummy")
    assert experts_of(model).has_even_scales
