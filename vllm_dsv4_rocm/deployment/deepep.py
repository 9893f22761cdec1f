"""ROCm DeepEP's limits and buffer sizes, checked before it can hang or corrupt memory.

The limits come from the source of ROCm/DeepEP at 92b4ae1. Of the way from there to e38ca42b, which
the Dockerfile builds, only pull requests 16 and 17 are accounted for, from their descriptions.
This module imports neither torch nor vLLM.
"""

import importlib
import inspect
from collections.abc import Iterator, Mapping

from dsv4_kernels.dims import cdiv
from dsv4_kernels.gpus import AMD_GPUS, GPUS_PER_NODE
from vllm_dsv4_rocm.deployment import all2all
from vllm_dsv4_rocm.deployment.all2all import Setup as Setup
from vllm_dsv4_rocm.errors import SetupError, one_line

LOW_LATENCY, HIGH_THROUGHPUT = "deepep_low_latency", "deepep_high_throughput"
ARCHITECTURES = tuple(name for name, gpu in AMD_GPUS.items() if gpu.has_deepep)

_HEAP, _CONTEXTS = "ROCSHMEM_HEAP_SIZE", "ROCSHMEM_MAX_NUM_CONTEXTS"
_DEPTH, _BUFFER = "NVSHMEM_QP_DEPTH", "VLLM_DEEPEP_BUFFER_SIZE_MB"
_DEFAULTS = {_HEAP: 1 << 30, _CONTEXTS: 32, _DEPTH: 1024, _BUFFER: 1024}
# vLLM pads rows to the next of these widths. ROCm DeepEP is compiled for those marked True.
_WIDTHS = {
    2048: True, 2560: True, 3072: False, 4096: True,
    5120: True, 6144: False, 7168: True, 8192: False,
}  # fmt: skip
_HIGH_THROUGHPUT_WORKGROUPS = 20  # vLLM's choice.
_OTHERWISE = "Use --all2all-backend allgather_reducescatter."


def _padded_width(setup: Setup) -> int:
    hidden_size = setup.spec.hidden_size
    return next((width for width in _WIDTHS if width >= hidden_size), hidden_size)


def _heap_request(setup: Setup, environment: Mapping[str, str]) -> int:
    """The bytes that each rank asks of rocSHMEM: for low latency, DeepEP's size hint.

    DBO asks for no more. Its halves take turns in the two buffers that the hint already holds.
    """
    if setup.backend == HIGH_THROUGHPUT:
        return _number(environment, _BUFFER) << 20 if setup.ranks > GPUS_PER_NODE else 0
    row = 2 * _padded_width(setup) + 16
    size = 4 * setup.most_experts * (setup.max_num_batched_tokens * row + 4)
    return (size // 128 + 1) * 128


def _contexts(setup: Setup) -> int:
    """Enough for builds with a context for each local expert or for each workgroup."""
    experts = setup.most_experts
    return max(_DEFAULTS[_CONTEXTS], experts // setup.ranks, cdiv(experts, 2))


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, str(_DEFAULTS[name])).strip()
    if not (text.isascii() and text.isdecimal()):
        raise SetupError(f"{name}={text!r} is not a whole number. Write it in digits.")
    return int(text)


def variables(setup: Setup, environment: Mapping[str, str]) -> dict[str, str]:
    """What rocSHMEM needs for `setup`. The heap's margin of two follows published deployments."""
    needed: dict[str, str] = {}
    if setup.backend not in (LOW_LATENCY, HIGH_THROUGHPUT):
        return needed
    if request := _heap_request(setup, environment):
        needed[_HEAP] = str(2 * request)
    if setup.backend == LOW_LATENCY:
        needed[_CONTEXTS] = str(_contexts(setup))
    return needed


def reserved_bytes(setup: Setup, environment: Mapping[str, str]) -> int:
    """rocSHMEM's heap, and the buffer for peers on the same node."""
    if setup.backend not in (LOW_LATENCY, HIGH_THROUGHPUT):
        return 0
    heap = _number(environment, _HEAP) if _heap_request(setup, environment) else 0
    return heap + (_number(environment, _BUFFER) << 20)


def _either_mode(setup: Setup) -> Iterator[str]:
    """The GPU comes first, since no other remedy would help there."""
    if setup.architecture not in ARCHITECTURES:
        supported = " and ".join(ARCHITECTURES)
        yield f"ROCm DeepEP runs on {supported}, not on {setup.architecture}. {_OTHERWISE}"
    if not setup.dispatches:
        yield (
            f"vLLM would ignore --all2all-backend {setup.backend}. Add --enable-expert-parallel "
            "and a --data-parallel-size of 2 or more, or drop the flag."
        )
    yield from all2all.problems(setup, "DeepEP")


def _buffer_bytes(setup: Setup) -> int:
    """DeepEP's hint for high throughput: a queue for each channel and each peer on the node."""
    channels, rows_in_a_chunk = _HIGH_THROUGHPUT_WORKGROUPS // 2, 256
    counters = 4 * (2 * cdiv(setup.ranks, GPUS_PER_NODE) + 3)
    # BF16 values, 8 bytes on the source, and room for 128 int64 ids, weights and scales.
    row = 2 * setup.spec.hidden_size + 8 + 128 * (8 + 4 + 4)
    return channels * min(setup.ranks, GPUS_PER_NODE) * (counters + rows_in_a_chunk * row)


def _high_throughput(setup: Setup, environment: Mapping[str, str]) -> Iterator[str]:
    ranks, top_k = setup.ranks, setup.spec.num_experts_per_tok
    local_experts = setup.most_experts // ranks
    if ranks not in (2, 4, 8, 16, 32, 64, 128):
        yield (
            f"High throughput needs a power of two from 2 to 128 ranks, not {ranks}. "
            "Change --data-parallel-size."
        )
    if ranks <= GPUS_PER_NODE and local_experts > 128:
        yield (
            f"High throughput allows 128 experts a rank on one node, not {local_experts}. "
            "Raise --data-parallel-size."
        )
    if top_k > 64:
        yield f"High throughput allows 64 experts a token, not {top_k}. {_OTHERWISE}"
    # With --rocm-explicit-ctx, each workgroup indexes rocSHMEM's array of contexts.
    if ranks > GPUS_PER_NODE and _number(environment, _CONTEXTS) < _HIGH_THROUGHPUT_WORKGROUPS:
        yield (
            "High throughput across nodes needs a rocSHMEM context for each workgroup. "
            f"Set {_CONTEXTS} to {_HIGH_THROUGHPUT_WORKGROUPS} or more."
        )
    needed = _buffer_bytes(setup)
    if _number(environment, _BUFFER) << 20 < needed:
        yield f"DeepEP's buffer is too small. Set {_BUFFER} to {(needed >> 20) + 1} or more."


def _low_latency(setup: Setup, environment: Mapping[str, str]) -> Iterator[str]:
    spec, ranks, tokens = setup.spec, setup.ranks, setup.max_num_batched_tokens
    instead = f"Use --all2all-backend {HIGH_THROUGHPUT}."
    if not _WIDTHS.get(_padded_width(setup)):
        built = ", ".join(str(width) for width, compiled in _WIDTHS.items() if compiled)
        size = spec.hidden_size
        yield f"Low latency is built for the hidden sizes {built}, not {size}. {instead}"
    if spec.num_experts_per_tok > 9:
        yield f"Low latency allows 9 experts a token, not {spec.num_experts_per_tok}. {instead}"
    if ranks not in (2, 4) and ranks % GPUS_PER_NODE:
        yield (
            f"Low latency needs 2, 4 or a multiple of 8 ranks, not {ranks}. "
            "Change --data-parallel-size."
        )
    if ranks * tokens % 4:
        yield f"With {ranks} ranks, --max-num-batched-tokens must be even, not {tokens}."
    if (depth := _number(environment, _DEPTH)) < 2 * (tokens + 1):
        yield (
            f"Low latency allows {depth // 2 - 1} batched tokens, not {tokens}. Lower "
            f"--max-num-batched-tokens, or set {_DEPTH} to {2 * (tokens + 1)} or more."
        )
    if ranks > GPUS_PER_NODE and _number(environment, _CONTEXTS) < (contexts := _contexts(setup)):
        yield f"rocSHMEM has too few contexts for {ranks} ranks. Set {_CONTEXTS}={contexts}."
    workgroups = cdiv(setup.most_experts, 2)
    if setup.compute_units is not None and setup.compute_units < workgroups:
        yield (
            f"Low latency waits on {workgroups} workgroups at once, and this GPU has "
            f"{setup.compute_units} compute units. {instead}"
        )
    if setup.moe_backend == "aiter":
        yield "AITER has no experts for low latency. Drop --moe-backend aiter."


def _heap(setup: Setup, environment: Mapping[str, str]) -> Iterator[str]:
    request, heap = _heap_request(setup, environment), _number(environment, _HEAP)
    if setup.memory_bytes is not None and max(request, heap) >= setup.memory_bytes:
        yield (
            f"A rocSHMEM heap of {max(request, heap):,} bytes does not fit this GPU. "
            f"Lower --max-num-batched-tokens and {_HEAP}."
        )
    if heap <= request:
        yield (
            f"DeepEP asks for {request:,} bytes of a rocSHMEM heap of {heap:,}. "
            f"Set {_HEAP}={2 * request}."
        )


def check(setup: Setup, environment: Mapping[str, str]) -> None:
    """Raise on the first limit that a DeepEP deployment breaks. Other backends pass."""
    if setup.backend == "deepep_v2":
        raise SetupError(f"ROCm DeepEP has no deepep_v2. Use --all2all-backend {LOW_LATENCY}.")
    if setup.backend not in (LOW_LATENCY, HIGH_THROUGHPUT):
        return
    mode = _low_latency if setup.backend == LOW_LATENCY else _high_throughput
    for problems in (_either_mode(setup), mode(setup, environment), _heap(setup, environment)):
        for problem in problems:
            raise SetupError(problem)


def check_library(backend: str) -> None:
    """Raise if `backend` needs a `deep_ep` that is missing or wrongly built."""
    if backend not in (LOW_LATENCY, HIGH_THROUGHPUT):
        return
    remedy = (
        "Build the image with `docker build -t vllm-dsv4-rocm --target deepep .`, "
        "or ROCm DeepEP alone as docs/expert-parallel.md describes."
    )
    try:
        library, compiled = map(importlib.import_module, ("deep_ep", "deep_ep_cpp"))
    except (ImportError, OSError) as error:
        raise SetupError(f"deep_ep does not import ({one_line(error)}). {remedy}") from None
    if getattr(compiled, "AITER_MOE", False):
        raise SetupError(
            "deep_ep was built with --aiter-moe, whose expert ids vLLM misreads. "
            "Build it again without that option."
        )
    if "explicitly_destroy" not in inspect.signature(library.Buffer).parameters:
        raise SetupError(f"This deep_ep is too old for vLLM: it lacks explicitly_destroy. {remedy}")
