"""When ranks share work: by the flags, or by what a timing of their links finds."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels import gpus
from dsv4_kernels.batch import Request, Run, prefill_run
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.checkpoint import generations, tiny
from vllm_dsv4_rocm.runtime import sharing
from vllm_dsv4_rocm.runtime.collectives import Collectives
from vllm_dsv4_rocm.runtime.state import on_triton

CPU, LIMIT = torch.device("cpu"), 1 << 20


def config(tp=8, dp=1):
    return SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=tp, data_parallel_size=dp),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8192),
        model_config=SimpleNamespace(max_model_len=4096),
    )


def flags(wish):
    return settings.load({settings.variable(x): wish for x in ("share_indexer", "share_tokens")})


@pytest.mark.parametrize(
    ("engine", "wish", "tokens", "indexer"),
    [
        (config(), "1", True, True),
        (config(), "0", False, False),
        (config(), "auto", False, False),
        (config(tp=1), "1", False, False),
        (config(dp=2), "1", False, True),
    ],
)
def test_before_any_timing_only_a_flag_shares(engine, wish, tokens, indexer):
    chosen = sharing.for_engine(engine, flags(wish))
    assert (chosen.min_tokens <= 8192) == tokens
    assert chosen.indexer_pays(8, Run(0, 112, LIMIT), 4) == indexer


def timed(monkeypatch, boundary_us, gather_us):
    """`boundary_us` gives the whole and the shared way's times for a number of tokens."""
    from vllm_dsv4_rocm.models import link_timing

    collectives = Collectives(sharing.for_engine(config(), flags("auto")))
    runtime = on_triton(flags("auto"), CPU, gpus.INTERPRETER)
    monkeypatch.setattr(Collectives, "size", 8)
    monkeypatch.setattr(link_timing, "_sublayer_boundaries", lambda _, __, n: [n])
    # 256 tokens by 1,024 keys in 10 us.
    readings = lambda _, calls: boundary_us(*calls) if len(calls) == 1 else (10, *gather_us)  # noqa: E731
    monkeypatch.setattr(link_timing, "_microseconds", readings)
    spec = generations.parse(tiny.config())
    link_timing.choose(config(), spec, dataclasses.replace(runtime, collectives=collectives))
    return collectives.sharing


def test_fast_links_share_long_steps_and_large_decodes(monkeypatch):
    chosen = timed(monkeypatch, lambda n: (n, 1200 + n / 4), (20, 120))
    assert chosen.min_tokens == 2048
    assert chosen.indexer_pays(8, Run(0, 112, LIMIT), 4)
    assert not chosen.indexer_pays(8, Run(0, 7, LIMIT), 4)
    assert chosen.indexer_pays(8, prefill_run([Request(0, 0, 64, LIMIT)], CPU), 4)


def test_slow_links_share_nothing(monkeypatch):
    chosen = timed(monkeypatch, lambda n: (n, 2 * n), (500, 90_000))
    assert chosen.min_tokens == math.inf
    assert not chosen.indexer_pays(8, prefill_run([Request(0, 0, 8192, LIMIT)], CPU), 4)
