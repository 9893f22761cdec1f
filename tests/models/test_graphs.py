"""The engine under CUDA graphs, with the auxiliary streams on and off."""

import contextlib
import functools

import pytest
import torch
import triton
import triton.language as tl

from tests.agreement import assert_agrees
from tests.harness import Engine
from tests.models.test_against_transformers import PROMPTS, REPLY, every_flag, scores
from vllm_dsv4_rocm.runtime import streams

pytestmark = pytest.mark.gpu

LONG_REPLY, MAIN = 40, 3


def options(mode):
    config = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 2, 4, 8, 128]}
    return {"enforce_eager": False, "compilation_config": config}


@triton.jit
def spin(turns_ptr, branch):
    for _ in range(tl.load(turns_ptr + branch)):
        tl.load(turns_ptr + branch, volatile=True)


@functools.cache
def delays():
    """For each side stream and then the main one. A captured graph reads them as it runs."""
    return torch.zeros(MAIN + 1, dtype=torch.int32, device="cuda")


def add_delays():
    side = streams.Fork.side

    @contextlib.contextmanager
    def delayed(self, index):
        with side(self, index):
            spin[(1,)](delays(), index)
            yield
        spin[(1,)](delays(), MAIN)

    streams.Fork.side = delayed


def batches_of_3_8_and_1(llm):
    """And then the last again, with each branch held back in turn."""
    results = []
    for prompts in (PROMPTS[1:], PROMPTS * 2, PROMPTS[:1]):
        results += scores(llm, prompts, LONG_REPLY)
    for branch in range(MAIN + 1):
        with torch.inference_mode():
            delays().zero_()[branch] = 2000
        results += scores(llm, PROMPTS[:1], LONG_REPLY)
    return results


@pytest.mark.parametrize("mode", ["FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"])
def test_graphs_agree_and_streams_change_no_bit(checkpoint, mode):
    breakable = {"VLLM_USE_BREAKABLE_CUDAGRAPH": str(int("PIECEWISE" in mode))}
    engines = [
        Engine(
            batches_of_3_8_and_1, checkpoint(), before=add_delays, **options(mode),
            env=breakable | {"VLLM_DSV4_ROCM_MULTI_STREAM": wanted},
        )
        for wanted in ("0", "1")
    ]  # fmt: skip
    serial, overlapped = (engine.result() for engine in engines)
    assert all(("(PIECEWISE)" in e.log) == ("PIECEWISE" in mode) for e in engines)
    assert_agrees(checkpoint(), serial, LONG_REPLY)
    for left, right in zip(serial, overlapped, strict=True):
        assert left.tokens == right.tokens
        assert left.logprobs.equal(right.logprobs)


def test_references_run_under_graphs_and_streams_are_timed(checkpoint):
    engine = Engine(
        scores, checkpoint(), env=every_flag("reference"), **options("FULL_DECODE_ONLY")
    )
    assert_agrees(checkpoint(), engine.result(), REPLY)
    assert "Streams at batch 8: serial " in engine.log
