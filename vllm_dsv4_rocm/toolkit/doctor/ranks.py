"""A process on each GPU: it checks its own, and then all sum a tensor through torch.distributed."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dsv4_kernels.device import detect
from vllm_dsv4_rocm.toolkit.doctor.supervisor import Finding
from vllm_dsv4_rocm.toolkit.worker import Failure, Worker

TIMEOUT_S = 300
"""For each of the two checks. They take seconds, once PyTorch and RCCL have loaded."""
_GRACE_S = 3
"""After one rank has failed, for the others to say how they fare."""
_REPEATS = 5
_GEMM_SIZE = {"cuda": 8192, "cpu": 128}
_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 24}
_REDUCED_BYTES = (64 << 10, 64 << 20)
"""About a decode step's hidden states, and a prefill's."""
_EXACT_IN_BF16 = 256
_PERIOD = 4093
"""A prime, so that a chunk in the wrong place shows."""
_ALL_REDUCE = "all-reduce"


class _Card(NamedTuple):
    kind: str
    """The ranks of one engine must have the same."""
    figures: str


def _seconds(device: torch.device, call: Callable[[], object]) -> float:
    """The mean of a few calls, after one that is not counted."""
    synchronize = getattr(torch, device.type).synchronize
    call()
    synchronize()
    started = time.perf_counter()
    for _ in range(_REPEATS):
        call()
    synchronize()
    return (time.perf_counter() - started) / _REPEATS


def _integers(count: int, most: int, seed: int, device: torch.device) -> torch.Tensor:
    period = torch.randint(most + 1, (_PERIOD,), generator=torch.Generator().manual_seed(seed))
    return period.to(device, torch.bfloat16).repeat(count // _PERIOD + 1)[:count]


def _gemm_tflops(device: torch.device) -> float:
    """By a permutation, so that the product is exact in any order of summing."""
    size = _GEMM_SIZE[device.type]
    matrix = _integers(size * size, _EXACT_IN_BF16, 0, device).view(size, size)
    shift = torch.eye(size, dtype=matrix.dtype, device=device).roll(1, 1)
    if not (matrix @ shift).equal(matrix.roll(1, 1)):
        raise Failure("a BF16 GEMM came out wrong")
    return 2 * size**3 / _seconds(device, lambda: matrix @ matrix) / 1e12


def _copy_gb_s(device: torch.device) -> float:
    """Bytes read and bytes written."""
    source = _integers(_COPY_BYTES[device.type] // 2, _EXACT_IN_BF16, 1, device)
    copy = torch.empty_like(source)
    seconds = _seconds(device, lambda: copy.copy_(source))
    if not copy.equal(source):
        raise Failure("a copy in its memory came out wrong")
    return 2 * source.nbytes / seconds / 1e9


def _card(name: str) -> _Card:
    device, kind, memory = torch.device(name), "a CPU", ""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info()
        kind = f"{detect(device).name} with {card.multi_processor_count} compute units"
        memory = f"{free / 2**30:.0f} of {total / 2**30:.0f} GiB free, "
    speeds = f"copies {_copy_gb_s(device):.0f} GB/s, BF16 GEMM {_gemm_tflops(device):.3g} TFLOPS"
    return _Card(kind, memory + speeds)


def _all_reduce(name: str, rank: int, size: int, store: str) -> list[float]:
    """The seconds for each of `_REDUCED_BYTES`."""
    device, seconds, wrong = torch.device(name), [], []
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    for num_bytes in _REDUCED_BYTES:
        count, most = num_bytes // 2, _EXACT_IN_BF16 // size
        total = _integers(count, most, rank, device)
        dist.all_reduce(total)
        for other in range(size):
            total -= _integers(count, most, other, device)
        if errors := int(total.count_nonzero()):
            wrong.append(f"{errors} of {count} sums were wrong")
        seconds.append(_seconds(device, lambda: dist.all_reduce(total)))  # noqa: B023
    # Only now, since the other ranks would wait for this one.
    if wrong:
        raise Failure(wrong[0])
    return seconds


def _size(num_bytes: int) -> str:
    return f"{num_bytes >> 20} MiB" if num_bytes >> 20 else f"{num_bytes >> 10} KiB"


def _card_finding(title: str, call: futures.Future[_Card], usual: _Card | None) -> Finding:
    if problem := call.exception():
        advice = "Check the card, or hide it with HIP_VISIBLE_DEVICES."
        return Finding(title, "torch", "failed", f"{problem}. {advice}")
    kind, figures = call.result()
    if usual is not None and kind != usual.kind:
        advice = "Show only GPUs of one kind, with HIP_VISIBLE_DEVICES."
        return Finding(title, "torch", "failed", f"it is {kind}, and not {usual.kind}. {advice}")
    return Finding(title, "torch", "passed", f"{kind}, {figures}")


def _sum_finding(titles: Sequence[str], calls: Sequence[futures.Future[Any]]) -> Finding:
    check = f"{_ALL_REDUCE} among {len(calls)} ranks"
    futures.wait(calls, return_when=futures.FIRST_EXCEPTION)
    futures.wait(calls, _GRACE_S)
    ranks_by_problem: dict[str, list[str]] = {}
    for title, call in zip(titles, calls, strict=True):
        if problem := call.exception() if call.done() else "it was still waiting":
            ranks_by_problem.setdefault(str(problem), []).append(title)
    if ranks_by_problem:
        problems = (f"on {', '.join(ranks)}, {text}" for text, ranks in ranks_by_problem.items())
        advice = "Run this again with NCCL_DEBUG=INFO. Give a container --ipc=host."
        return Finding(check, "torch", "failed", f"{'; '.join(problems)}. {advice}")
    slowest = [max(times) for times in zip(*(call.result() for call in calls), strict=True)]
    figures = (
        f"{_size(num_bytes)} in {seconds * 1e6:,.0f} us"
        for num_bytes, seconds in zip(_REDUCED_BYTES, slowest, strict=True)
    )
    return Finding(check, "torch", "passed", f"exact sums, {', '.join(figures)}")


def title(rank: int, device: str) -> str:
    return f"rank {rank}" if device == "cpu" else f"GPU {torch.device(device).index}"


def run(devices: Sequence[str], prepare: Callable[[], object] = int) -> Iterator[Finding]:
    """A finding for each device, and one for the all-reduce. Each process first runs `prepare`."""
    titles, size = [title(*each) for each in enumerate(devices)], len(devices)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        # The pool waits for its calls, which end when the workers are closed.
        pool = stack.enter_context(futures.ThreadPoolExecutor(size))
        workers = [stack.enter_context(contextlib.closing(Worker(prepare))) for _ in devices]
        cards = [
            pool.submit(worker.call, TIMEOUT_S, _card, device)
            for worker, device in zip(workers, devices, strict=True)
        ]
        usual = next((call.result() for call in cards if not call.exception()), None)
        findings = [_card_finding(*each, usual) for each in zip(titles, cards, strict=True)]
        yield from findings
        if size == 1 or any(finding.status == "failed" for finding in findings):
            why = "there is one rank" if size == 1 else "a rank has failed on its own"
            yield Finding(_ALL_REDUCE, "torch", "skipped", why)
            return
        sums = [
            pool.submit(worker.call, TIMEOUT_S, _all_reduce, device, rank, size, f"{folder}/store")
            for rank, (worker, device) in enumerate(zip(workers, devices, strict=True))
        ]
        yield _sum_finding(titles, sums)
