"""An op that is added by the steps in docs/architecture.md reaches every reader of the skeleton.

It gets its line in `Ops`, its case and its call in a layer. Nothing else is told of it.
"""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from dsv4_kernels import tiles
from dsv4_kernels.cases import dense, served, tensor_case
from dsv4_kernels.cases.case import BF16, one_result
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS, Op
from tests.emulated import on
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import tiny
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.runtime import selection
from vllm_dsv4_rocm.runtime.state import on_triton

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
OUTPUTS, SCRATCH_BYTES = 16, 1 << 29


@triton.jit(do_not_specialize=["M"])
def _probe_kernel(x_ptr, w_ptr, out_ptr, M, K: tl.constexpr, GAIN: tl.constexpr):
    token, n = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    acc = tl.zeros((16, 16), tl.float32)
    for first in range(0, K, 32):
        k = first + tl.arange(0, 32)
        x = tl.load(x_ptr + token * K + k[None, :], token < M, 0.0)
        acc = tl.dot(x, tl.load(w_ptr + n * K + k[:, None]), acc)
    tl.store(out_ptr + token * 16 + n, acc * GAIN, token < M)


def probe_reference(x, weight):
    return (x.float() @ weight.dequantize().T).bfloat16()


def probe_triton(gpu, x, weight, gain=1.0):
    x.new_empty(SCRATCH_BYTES if x.is_meta else 0, dtype=torch.uint8)
    out, tile = x.new_empty(len(x), OUTPUTS), tiles.pick(gpu.tiles.top_k, len(x))
    _probe_kernel[(triton.cdiv(len(x), 16),)](
        x.contiguous(), weight.values, out, len(x), x.shape[1], gain, **gpu.launch_options(tile)
    )
    return out


def probe(rng, num_tokens, k):
    return one_result(BF16, rng.normal(num_tokens, k), dense.weight(rng, "bf16", OUTPUTS, k))


def add_the_op(monkeypatch, launcher=probe_triton):
    """It comes after the last collective of a layer's own `forward`, in no sublayer."""
    from vllm_dsv4_rocm.models.v4.decoder import DecoderLayer

    def forward(layer, *args, original=DecoderLayer.forward):
        y, residual = original(layer, *args)
        layer.ops.probe(y, layer.ffn.gate.projection.weight)
        return y, residual

    monkeypatch.setitem(OPS, "probe", Op("compressor", probe_reference, launcher))
    monkeypatch.setitem(served._SERVED, "probe", lambda x, _: tensor_case(probe, "new", *x.shape))
    monkeypatch.setattr(DecoderLayer, "forward", forward)


def engine():
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    options = {"max_model_len": 512, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    content = tiny.config(n_routed_experts=OUTPUTS)
    return UnstartedEngine(content, options | {"tensor_parallel_size": 2}, 1 << 30)


def runtime():
    return on_triton(settings.load({}), CPU, detect(GPU))


@on("gfx942")
def test_the_self_check_runs_it(monkeypatch):
    add_the_op(monkeypatch, lambda *args: probe_triton(*args, gain=1.05))
    flags = settings.load({})
    backends = dict.fromkeys(flags.backends, "reference") | {"compressor": "auto"}
    with pytest.raises(SetupError, match="failed the self-check on probe: new"):
        selection.build_runtime(
            dataclasses.replace(flags, backends=backends), CPU, detect(GPU), engine().launches
        )


@on("gfx942")
def test_the_warm_up_builds_and_runs_it(monkeypatch):
    from vllm_dsv4_rocm.compat import vllm_hooks
    from vllm_dsv4_rocm.models import warm_up
    from vllm_dsv4_rocm.models.launches.recorder import Recorder
    from vllm_dsv4_rocm.models.launches.skeleton import Skeleton
    from vllm_dsv4_rocm.runtime import self_check

    add_the_op(monkeypatch)
    built, recorder, config = [], Recorder(detect(GPU)), engine().config
    monkeypatch.setattr(
        self_check, "compile_launches", lambda listed, _: built.extend(listed) or {}
    )
    started = dataclasses.replace(runtime(), launches=engine().launches(runtime()))
    with vllm_hooks.as_first_rank(config.parallel_config):
        skeleton = Skeleton(config, started, recorder.ops)
        skeleton.bind_caches(1 << 30)
        warm_up._warm_up(skeleton.target)
    assert "probe" in {x.op for x in built} & {x.op for x in recorder.calls.values()}


@on("gfx942")
def test_the_compile_gate_lists_it(monkeypatch):
    from vllm_dsv4_rocm.toolkit.doctor import compile_gate

    add_the_op(monkeypatch)
    monkeypatch.setattr(compile_gate, "_engines", lambda _: [engine()])
    assert "probe" in {launch.op for launch in compile_gate.launches(detect(GPU))}


@on("gfx942")
def test_the_tuner_times_it_for_each_layer(monkeypatch):
    from vllm_dsv4_rocm.toolkit.tune import deployment
    from vllm_dsv4_rocm.toolkit.tune.work import Slot, trace

    add_the_op(monkeypatch)
    (work,) = (x for x in deployment.works(engine(), detect(GPU), [4], 300) if "probe" in x.name)
    assert work.count == engine().spec.num_layers
    assert trace(detect(GPU), work.launch).slots == {Slot("top_k", 4)}


@on("gfx942")
def test_the_model_of_times_counts_it(monkeypatch):
    from amdcost import survey
    from amdcost.workloads import Steps, workloads

    add_the_op(monkeypatch)
    gpu = detect(GPU)
    listed = workloads(gpu, (Steps("Tiny", engine(), (4,), "compressor"),))
    (call,) = survey(gpu, [each for each in listed if "probe" in each.name])
    assert call.times == engine().spec.num_layers and call.launches[0].matrix > 0


@on("gfx942")
def test_plan_counts_its_scratch(monkeypatch):
    from vllm_dsv4_rocm.models.launches.footprint import Footprint

    before = Footprint(engine().config, runtime()).step_bytes(16, 512)
    add_the_op(monkeypatch)
    assert before < SCRATCH_BYTES < Footprint(engine().config, runtime()).step_bytes(16, 512)
