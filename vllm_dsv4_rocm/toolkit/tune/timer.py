"""Check one call against its reference, and time it. This runs in the process that has the GPU."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsv4_kernels import cases
from dsv4_kernels.cases import Inputs, Rng
from dsv4_kernels.cases.case import Observed, differences
from dsv4_kernels.cases.served import Launch, case_for
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.ops.experts import ExpertWeights
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.compat.triton_jit import described
from vllm_dsv4_rocm.runtime import self_check
from vllm_dsv4_rocm.toolkit.bench import timing
from vllm_dsv4_rocm.toolkit.tune import inputs
from vllm_dsv4_rocm.toolkit.tune.work import Work, call
from vllm_dsv4_rocm.toolkit.worker import Failure

_KEPT_MEMORY = 0.4
"""The part of the GPU's memory in which inputs wait for their next candidate."""
_WRITERS = ("kv_insert", "compress", "write_caches")
"""These change their arguments, which therefore cannot be kept for a second check."""


class _Prepared(NamedTuple):
    inputs: Inputs
    expected: dict[str, Observed]


_prepared: dict[Hashable, _Prepared] = {}
"""The most recently used comes last."""
_experts: dict[Any, ExpertWeights] = {}


def _spoil(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


class _SpoiltMemory(TorchDispatchMode):
    """Otherwise a tile that skips part of its output would pass on the last candidate's values."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return _spoil(result) if "empty" in op.name() else result


def _shared(arg: Any) -> Any:
    return _experts.setdefault(described(arg), arg) if isinstance(arg, ExpertWeights) else arg


def _frozen(seen: Observed) -> Observed:
    frozen = seen._replace(values=seen.values.clone())
    return frozen._replace(scale=functools.cache(seen.scale)) if seen.scale else frozen


def _prepare(device: torch.device, gpu: Gpu, work: Work) -> _Prepared:
    # A name tells works apart only among those of one set of thresholds.
    key = work, described(work.launch.args)
    if key not in _prepared:
        limit = _KEPT_MEMORY * torch.cuda.get_device_properties(0).total_memory
        while _prepared and torch.cuda.memory_allocated() > limit:
            del _prepared[next(iter(_prepared))]
        made = inputs.timed_case(work).make(Rng(device, gpu.fnuz_window))
        made = made._replace(args=tuple(map(_shared, made.args)))
        result = OPS[work.launch.op].reference(*made.args)
        expected = {name: _frozen(seen) for name, seen in made.observe(result).items()}
        _prepared[key] = _Prepared(made, expected)
    _prepared[key] = _prepared.pop(key)
    return _prepared[key]


def time_of(
    device: torch.device, gpu: Gpu, work: Work, bind: Callable[..., Callable[[], object]]
) -> float:
    """Microseconds for the call that `bind` makes of the work's arguments, with no check."""
    copies = inputs.Copier(work).copies(_prepare(device, gpu, work).inputs.args)
    return timing.microseconds([bind(*args) for args in copies])


def _mistakes(device: torch.device, gpu: Gpu, work: Work) -> list[str]:
    op = work.launch.op
    if op in _WRITERS:
        return cases.check(inputs.timed_case(work), OPS[op].on(gpu), device, gpu.fnuz_window)
    (args, observe), expected = _prepare(device, gpu, work)
    args = inputs.Copier(work).as_served(args)
    if (out := inspect.signature(OPS[op].reference).bind(*args).arguments.get("out")) is not None:
        _spoil(out)
    with _SpoiltMemory():
        result = call(gpu, op, args)
    return differences(observe(result), expected)


def microseconds(device: torch.device, gpu: Gpu, work: Work) -> float:
    if wrong := _mistakes(device, gpu, work):
        raise Failure(f"wrong result for {work.name}: {wrong[0]}")
    op = work.launch.op
    return time_of(device, gpu, work, lambda *copy: functools.partial(call, gpu, op, copy))


def check(device: torch.device, gpu: Gpu, launch: Launch) -> None:
    case = case_for(launch)
    if problem := self_check.problem(case, OPS[launch.op].on(gpu), device, gpu):
        raise Failure(f"failed the self-check on {case}: {problem}")
