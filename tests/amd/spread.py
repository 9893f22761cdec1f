"""Two expert-parallel ranks on emulated GPUs, for tests of what lies around the kernels."""

import dataclasses
import functools
import re

import torch
from torch.overrides import TorchFunctionMode

from dsv4_kernels.registry import OPS
from tests.amd.served import OPTIONS
from tests.deployment.stand_in import WITH_STAND_IN
from tests.harness import Engine, results
from vllm_dsv4_rocm import settings
from vllm_dsv4_rocm.toolkit.servers import free_port

TIMEOUT, FAMILIES = 2400, tuple(settings.BACKEND_CHOICES)


def on_references(*but):
    """Variables. An emulated step takes seconds for each family that runs as assembly."""
    chosen = {settings.variable(family): "reference" for family in FAMILIES if family not in but}
    return chosen | {settings.variable("self_check"): "0"}


class HeightBlind(TorchFunctionMode):
    """PyTorch's float32 sums and functions round by a value's place in its tensor. These do not."""

    _INEXACT = re.compile(
        r"(__)?(matmul|einsum|sum|mean|softmax|sigmoid|softplus|silu|exp2?|log2?|r?sqrt)(__)?"
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not self._INEXACT.fullmatch(function.__name__) or any(
            each.dtype != torch.float32 for each in args if torch.is_tensor(each)
        ):
            return function(*args, **kwargs or {})
        wide = (each.double() if torch.is_tensor(each) else each for each in args)
        return function(*wide, **kwargs or {}).float()


def prepare_references():
    """Make each one a single launch, whose bits do not depend on the rest of its batch.

    An emulated graph would otherwise keep every tensor that they make, gigabytes in all.
    """
    from vllm import envs

    from rocm_on_cpu import hip

    # So that workers inherit them.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"

    def launch(reference, *args, **kwargs):
        with HeightBlind():
            return reference(*args, **kwargs)

    for name, op in OPS.items():
        reference = functools.wraps(op.reference)(functools.partial(launch, op.reference))
        OPS[name] = dataclasses.replace(op, reference=hip.kernel(reference))


def engine(scenario, folder, *args, env, gpu="gfx942", **options):
    env = {settings.variable("multi_stream"): "1"} | env
    # Emulating every size of batch takes minutes. `test_engine.py` runs that warm-up.
    options = OPTIONS | {"kernel_config": {"enable_jit_warmup": False}} | options
    options["before"] = prepare_references
    return Engine(scenario, folder, *args, emulate=gpu, env=env, timeout=TIMEOUT, **options)


def two_ranks(scenario, folder, *args, backend, env, **options):
    """The values of `scenario(llm, rank, *args)`."""
    paths = ":".join(filter(None, (env.get("PYTHONPATH"), WITH_STAND_IN["PYTHONPATH"])))
    env = env | {"PYTHONPATH": paths, "VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}
    options |= {"enable_expert_parallel": True, "all2all_backend": backend}
    # With each worker in its engine's process.
    options["distributed_executor_backend"] = "uni"
    engines = [
        engine(
            scenario, folder, rank, *args, **options,
            env=env | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
        )
        for rank in range(2)
    ]  # fmt: skip
    return results(engines, TIMEOUT)


def decode_graphs(*sizes):
    return {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(sizes)}
