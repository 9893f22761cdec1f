"""The emulated GPU as the stand-in sees it: launches, builds on first use, and aborts."""

import collections
import functools

import torch

from rocm_on_cpu import hip

CALLS = collections.Counter()
"""How often each entry point ran, replays included."""
BUILDS = set()
"""What AITER would have compiled or loaded so far."""


class Abort(BaseException):
    """AITER would end the process here, or read garbage. No `except Exception` survives that."""


def architecture():
    return torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0]


def fp8():
    return torch.float8_e4m3fnuz if architecture() == "gfx942" else torch.float8_e4m3fn


def require(condition, problem):
    if not condition:
        raise Abort(problem)


def dense(dtype, **tensors):
    """For kernels that take bare pointers."""
    for name, tensor in tensors.items():
        require(tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}")
        require(tensor.is_contiguous(), f"{name} has strides {tensor.stride()}")


def build(*key):
    """Compile the variant that `key` names, unless that has been done. A capture forbids it."""
    name = " ".join(map(str, key))
    hip.first_use(f"AITER's build of {name}")
    BUILDS.add(name)


def integer_class(value):
    """What Triton specialises an integer argument on."""
    return "one" if value == 1 else "odd" if value % 16 else "sixteens"


def power_of_two(value):
    return value > 0 and value & (value - 1) == 0


def launch(function):
    """Count `function`, and make it one launch in a captured graph."""

    @functools.wraps(function)
    def counted(*args, **kwargs):
        CALLS[function.__name__] += 1
        return function(*args, **kwargs)

    return functools.wraps(function)(hip.kernel(counted))
