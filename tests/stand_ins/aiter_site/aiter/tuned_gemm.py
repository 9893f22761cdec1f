"""The BF16 GEMM to which vLLM sends its unquantised linear layers on gfx950."""

import types

from aiter import _gpu
from rocm_on_cpu import hip


@_gpu.launch
def tuned_mm(inp, weights, bias=None):
    _gpu.build("split-K GEMM", *weights.shape)
    # It is zeroed when it is made. Made in a graph that is never replayed, it stays garbage.
    hip.first_use("AITER's split-K semaphore", per_stream=True)
    y = inp.float() @ weights.float().T
    return (y if bias is None else y + bias).to(inp.dtype)


tgemm = types.SimpleNamespace(mm=tuned_mm)
