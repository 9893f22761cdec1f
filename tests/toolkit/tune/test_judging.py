"""Which of AITER and Triton a tuning keeps, from made-up times."""

from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels.gpus import AMD_GPUS
from dsv4_kernels.tiles import ANY
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.toolkit.tune.comparison import Timings
from vllm_dsv4_rocm.toolkit.tune.session import judge
from vllm_dsv4_rocm.toolkit.tune.work import Work

TRITON_US = 10


def winner(op, aiter_us):
    """`aiter_us` is by the tokens of a step."""
    timings = []
    for tokens, time in aiter_us.items():
        launch = SimpleNamespace(op=op, batch=tokens, args=(torch.empty(tokens, 0),))
        timings.append(Timings(Work(str(tokens), launch, 1, 8192), TRITON_US, time))
    return judge(timings, SimpleNamespace(weights={each.work: 1 for each in timings})).faster


@pytest.mark.parametrize(
    ("op", "aiter_us", "expected"),
    [
        ("linear", {7: 20, 28: 11, 112: 9, 8192: 5}, {32: "triton", ANY: "aiter"}),
        ("linear", {7: 9, 28: 11, 8192: 9}, {8: "aiter", 32: "triton", ANY: "aiter"}),
        ("mhc_step", {7: 20, 8192: 11}, "triton"),
        # AITER rearranges the experts' weights, so its gain in prefill cannot be had alone.
        ("experts", {7: 20, 8192: 5}, "triton"),
    ],
)
def test_each_size_has_its_winner_and_the_file_keeps_it(op, aiter_us, expected, tmp_path):
    assert winner(op, aiter_us) == expected
    gpu = AMD_GPUS["gfx942"]
    path = tuning.path_for(tmp_path, gpu)
    tuning.save(path, gpu, tuning.Tuning(gpu.tiles, faster={"linear": expected}), {})
    assert tuning.read(path, gpu).faster == {"linear": expected}
