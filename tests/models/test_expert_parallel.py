"""The real engine, through vLLM's real DeepEP classes, over the stand-in for `deep_ep`."""

import dataclasses
import functools

import pytest
import torch

from dsv4_kernels.registry import OPS
from tests.agreement import assert_agrees
from tests.deployment.stand_in import WITH_STAND_IN
from tests.harness import TWO_LAYERS, Engine, in_engine, prompt, results
from tools.data_parallel import MEAN_DIFFERENCE
from vllm_dsv4_rocm.deployment.deepep import HIGH_THROUGHPUT, LOW_LATENCY
from vllm_dsv4_rocm.toolkit.evaluation.scoring import score
from vllm_dsv4_rocm.toolkit.servers import free_port

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("expert parallel")]

REPLY = 5
# Odd lengths do not split evenly between tensor-parallel peers. The second rank goes idle.
PROMPTS = [[prompt(301), prompt(91, 1)], [prompt(113, 2)]]


def watch_dispatch(model):
    experts = model.model.layers[0].ffn.experts.routed_experts
    transport = experts.quant_method.moe_kernel.prepare_finalize
    send, model.sent = transport.prepare_async, []

    def counted(rows, *args, **kwargs):
        model.sent.append(len(rows))
        return send(rows, *args, **kwargs)

    transport.prepare_async = counted
    return type(transport).__module__, getattr(transport, "use_fp8_dispatch", False)


def first_dispatch(model):
    return model.sent[0]


def on_one_rank(llm, prompts):
    (transport, *_) = llm.apply_model(watch_dispatch)
    return score(llm, prompts, REPLY), transport, llm.apply_model(first_dispatch)


def alone(llm):
    return score(llm, PROMPTS[0] + PROMPTS[1], REPLY)


def round_rows_as_fp8_dispatch_does():
    op = OPS["experts"]

    def rounded(x, *rest):
        groups = x.float().unflatten(1, (-1, 128))
        steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / 224
        rows = (groups / steps).to(torch.float8_e4m3fnuz).float() * steps
        return op.reference(rows.flatten(1).bfloat16(), *rest)

    OPS["experts"] = dataclasses.replace(op, reference=rounded)


@functools.cache
def single_rank(folder, fp8_dispatch):
    return in_engine(
        alone, folder, before=round_rows_as_fp8_dispatch_does if fp8_dispatch else None
    )


@pytest.mark.parametrize(
    ("kind", "backend", "peers"),
    [
        pytest.param("fp4", LOW_LATENCY, 1, marks=pytest.mark.full),
        pytest.param("fp8", LOW_LATENCY, 2, marks=pytest.mark.full),
        ("fp4", HIGH_THROUGHPUT, 2),
    ],
)
def test_two_ranks_match_one(checkpoint, kind, backend, peers):
    folder = checkpoint(kind, **TWO_LAYERS)
    env = WITH_STAND_IN | {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}
    engines = [
        Engine(
            on_one_rank, folder, prompts, tensor_parallel_size=peers, max_num_batched_tokens=128,
            enable_expert_parallel=True, all2all_backend=backend,
            env=env | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
        )
        for rank, prompts in enumerate(PROMPTS)
    ]  # fmt: skip
    (first, (module, fp8_dispatch), sent), (second, *_) = results(engines)
    assert module.endswith("deepep_ll" if backend == LOW_LATENCY else "deepep_ht")
    assert fp8_dispatch == (kind == "fp8")
    assert sent == [128 // peers] * peers, "no token is dispatched twice"
    assert_agrees(folder, first + second, REPLY)
    for spread, single in zip(first + second, single_rank(folder, fp8_dispatch), strict=True):
        assert (spread.logprobs - single.logprobs)[:-REPLY].abs().mean() < MEAN_DIFFERENCE
