"""Time AITER on the calls that Triton was timed on, a family of ops at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

from dsv4_kernels.cases import Rng
from dsv4_kernels.cases.served import case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.linear import Projection
from dsv4_kernels.registry import OPS, triton_ops
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.backends.aiter import AITER
from vllm_dsv4_rocm.compat import vllm_hooks
from vllm_dsv4_rocm.models.launches.unstarted import UnstartedEngine
from vllm_dsv4_rocm.models.layers.aiter import selection as layer_swaps
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.runtime.state import Runtime, on_triton
from vllm_dsv4_rocm.toolkit.tune import timer
from vllm_dsv4_rocm.toolkit.tune.work import Work
from vllm_dsv4_rocm.toolkit.worker import Failure

Call = Callable[[], Any]
Rivals = dict[str, Callable[..., Call]]
"""By op, a function from its arguments to what a layer would run in its place with AITER."""

SECONDS = 3600
"""For one family. AITER builds its modules on first use, which takes minutes."""


class Timings(NamedTuple):
    work: Work
    triton_us: float
    aiter_us: float


def _linear_rivals(gpu: Gpu) -> Rivals:
    from vllm_dsv4_rocm.backends.aiter import linear as aiter_linear

    ops = triton_ops(gpu)

    def gemm(projection: Projection, groups: int = 1) -> Callable[[torch.Tensor], Any]:
        weight, limit, dtype = projection
        if (weight.format, groups, dtype) != ("fp8", 1, torch.bfloat16):
            return lambda x: ops.linear(x, weight, groups, limit, dtype)
        prepared = aiter_linear.prepare_in_place(gpu, weight)
        return lambda x: aiter_linear.gemm(x, prepared, limit)

    def linear(x: torch.Tensor, weight: Any, groups: int, limit: Any, dtype: Any, _: bool) -> Call:
        return functools.partial(gemm(Projection(weight, limit, dtype), groups), x)

    def linears(x: torch.Tensor, projections: Sequence[Projection]) -> Call:
        gemms = list(map(gemm, projections))
        return lambda: [each(x) for each in gemms]

    def linears_and_norm(x: torch.Tensor, norms: Any, eps: float, projections: Any) -> Call:
        run = linears(x, projections)
        return lambda: ops.rms_norm(run()[0], norms, eps)

    def normed_linears(x: torch.Tensor, norms: Any, eps: float, projections: Any) -> Call:
        gemms = list(map(gemm, projections))

        def run() -> Any:
            first, _ = ops.rms_norm(x, norms, eps)
            return [each(first) for each in gemms]

        return run

    return {each.__name__: each for each in (linear, linears, linears_and_norm, normed_linears)}


def _expert_rivals(engine: UnstartedEngine, runtime: Runtime) -> Rivals:
    """vLLM's layer does the work of `experts` and `combine`, but for adding the shared expert."""
    from vllm_dsv4_rocm.models.layers.aiter import experts_check

    ops, spec, rng = runtime.ops, engine.spec, Rng(runtime.device)
    parallel = experts_check.parallel_config(engine.config)
    layer, _ = experts_check.loaded_layer(spec, runtime, parallel, rng, spec.n_routed_experts)

    def apply(x: torch.Tensor, topk_weights: torch.Tensor, ids: torch.Tensor) -> Any:
        return experts_check.apply(layer, x, topk_weights, ids, spec.n_routed_experts)

    def experts(x: torch.Tensor, ids: torch.Tensor, *_: Any) -> Call:
        return functools.partial(apply, x.contiguous(), rng.floats(*ids.shape), ids)

    def route_up(x: torch.Tensor, logits: Any, gate: Any, _: Any, *rest: Any) -> Call:
        rows = x.contiguous()
        return lambda: apply(rows, *ops.route(logits, gate, *rest))

    def combine(*args: Any) -> Call:
        shared = args[-1]
        return lambda: shared is None or shared + shared

    def down_combine(_: Any, __: Any, shared: Any, shared_w2: Any) -> Call:
        if shared_w2 is None:
            return combine(shared)
        return lambda: combine(ops.linear(shared, shared_w2))()

    return {each.__name__: each for each in (experts, route_up, combine, down_combine)}


def _rivals(family: str, engine: UnstartedEngine, runtime: Runtime) -> Rivals:
    if family == "linear":
        return _linear_rivals(runtime.gpu)
    if family == "moe":
        if problem := layer_swaps.problem(family, engine.config, engine.spec, runtime):
            raise Failure(problem)
        return _expert_rivals(engine, runtime)
    functions = AITER.ops(family, runtime.gpu).items()
    return {op: functools.partial(functools.partial, function) for op, function in functions}


def _timings(works: Sequence[Work], rivals: Rivals, runtime: Runtime) -> Iterator[Timings]:
    device, gpu = runtime.device, runtime.gpu
    for work in works:
        if rival := rivals.get(work.launch.op):
            try:
                ours = timer.microseconds(device, gpu, work)
            except Failure:
                ours = math.inf  # The search has reported it.
            yield Timings(work, ours, timer.time_of(device, gpu, work, rival))


@torch.no_grad()
def run(
    device: torch.device, gpu: Gpu, engine: UnstartedEngine, family: str, works: Sequence[Work]
) -> list[Timings]:
    """AITER must first pass the checks that start-up gives it. This needs the GPU."""
    works = [work for work in works if OPS[work.launch.op].family == family]
    checks = AITER.checks(family, gpu, (), [case_for(work.launch) for work in works])
    if problem := self_check.first_problem(checks, device, gpu):
        raise Failure(f"aiter failed the self-check on {problem}")
    if not is_workspace_manager_initialized():
        init_workspace_manager(device)
    config, runtime = (
        vllm_hooks.scratch_config(engine.config),
        on_triton(settings.load(), device, gpu),
    )
    with (
        vllm_hooks.as_first_rank(config.parallel_config),
        set_current_vllm_config(config),
        override_forward_context(create_forward_context(None, config)),
    ):
        return list(_timings(works, _rivals(family, engine, runtime), runtime))
