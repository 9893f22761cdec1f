"""Which GEMMs Flash's layers fuse, and which they round to FP8, by their recorded launches."""

import torch

from dsv4_kernels.device import detect
from tests.emulated import on
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import released
from vllm_dsv4_rocm.runtime import selection

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def launches(environment):
    from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine

    options = {"tensor_parallel_size": 4, "max_num_batched_tokens": 1100}
    runtime = selection.unchecked_runtime(settings.load(environment), CPU, detect(GPU))
    return UnstartedEngine(released.config("flash"), options, 1).launches(runtime)


def in_fp8(recorded):
    """The shapes of the weights, by batch."""
    rounded = [x for x in recorded if x.op == "linear" and x.args[-1]]
    return {(x.batch, *x.args[1].values.shape) for x in rounded}


@on("gfx942")
def test_short_batches_are_fused_and_large_gemms_rounded():
    recorded = launches({})
    # wqa_wkv, the two wq_b and wo_b; not wo_a or the narrow shared expert.
    assert in_fp8(recorded) == {(1025, 1536, 4096), (1025, 8192, 1024), (1025, 4096, 2048)}
    fused = {
        (x.op, *(len(p.weight.values) for p in x.args[-1])) for x in recorded if "linears" in x.op
    }
    assert {("linears", 1536, 2048, 512, 64), ("normed_linears", 8192, 8192)} <= fused


@on("gfx942")
def test_the_flags_leave_activations_and_aiters_gemms_alone():
    flags = {settings.variable("fp8_activations"): "0", settings.variable("linear"): "aiter"}
    recorded = launches(flags | {"VLLM_ROCM_USE_AITER": "1"})
    assert not in_fp8(recorded)
    assert {x.op for x in recorded if "linear" in x.op} == {"linear"}
