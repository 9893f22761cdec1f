"""Triton's launches reach the emulator through its driver interface."""

import gc
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

import amdsim
from dsv4_kernels.gpus import AMD_GPUS
from tests.emulator.child import in_child
from vllm_dsv4_rocm.compat.triton_interpreter import supply_mm_out_dtype

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("emulator")]


@triton.jit
def _affine_kernel(x_ptr, absent_ptr, out, gain, negate, BLOCK: tl.constexpr):
    out_ptr, (stride, shift) = out
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x_ptr + at) * gain + (shift >> 32)
    if absent_ptr is None:
        tl.store(out_ptr + at * stride, tl.where(negate, -y, y))


@triton.jit
def _double_kernel(x_ptr):
    tl.store(x_ptr, 2 * tl.load(x_ptr))


@triton.jit
def _follow_kernel(table_ptr):
    tl.store(tl.load(table_ptr).to(tl.pointer_type(tl.int32)), 7)


@triton.jit
def _place_kernel(out_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out_ptr + at, 10000 * z + 100 * y + x)


@triton.jit
def _atomics_kernel(keys_ptr, counts_ptr, tickets_ptr, sums_ptr, peaks_ptr, totals_ptr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    keys = tl.load(keys_ptr + at)
    tl.store(tickets_ptr + at, tl.atomic_add(counts_ptr + keys, 1))
    tl.atomic_add(sums_ptr + keys, at.to(tl.float32))
    tl.atomic_max(peaks_ptr + keys, at - 100)
    tl.atomic_add(totals_ptr + keys, at.to(tl.int64) << 30)


class Recording(amdsim.EmulatedDriver):
    def __init__(self):
        super().__init__("gfx942")
        self.launches = []

    def submit(self, launch):
        self.launches.append(launch)


def affine(negate):
    out = torch.zeros(4, 2)
    with amdsim.emulating("gfx942"):
        _affine_kernel[2,](torch.arange(4.0), None, (out, (2, 3 << 32)), 0.5, negate, BLOCK=2)
    return out[:, 0].tolist()


def test_none_tuples_floats_and_bools_are_passed():
    assert in_child(affine, False) == [3, 3.5, 4, 4.5]
    assert in_child(affine, True) == [-3, -3.5, -4, -4.5]


def places(architecture):
    out = torch.zeros(3, 5, 20, dtype=torch.int32)
    with amdsim.emulating(architecture):
        _place_kernel[20, 5, 3](out)
    return out.flatten().tolist()


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100", "gfx1201"])
def test_each_workgroup_knows_its_place(architecture):
    expected = [10000 * z + 100 * y + x for z in range(3) for y in range(5) for x in range(20)]
    assert in_child(places, architecture) == expected


def atomics(architecture):
    keys = torch.arange(128, dtype=torch.int32) % 2
    counts, tickets = torch.zeros(2, dtype=torch.int32), torch.zeros(128, dtype=torch.int32)
    sums, peaks, totals = torch.zeros(2), counts - 1000, counts.long()
    with amdsim.emulating(architecture):
        _atomics_kernel[2,](keys, counts, tickets, sums, peaks, totals)
    return [x.tolist() for x in (counts, tickets[::2].sort().values, sums, peaks, totals)]


@pytest.mark.parametrize("architecture", AMD_GPUS)
def test_atomics_lose_no_update(architecture):
    counts, tickets, sums, peaks, totals = in_child(atomics, architecture)
    assert counts == [64, 64] and tickets == list(range(64)) and peaks == [26, 27]
    assert sums == [4032, 4096] and totals == [4032 << 30, 4096 << 30]


def record_and_replay():
    x = torch.ones(1)
    with Recording().activated() as recording:
        _double_kernel.warmup(x, grid=(1,))
        _double_kernel[0,](x)
        _double_kernel[1,](x)
    (launch,) = recording.launches
    seen = [x.item()]
    for _ in range(2):
        launch.execute()
        seen.append(x.item())
    del x
    gc.collect()
    launch.execute()
    (storage,) = launch.storages
    return launch.name, launch.module, [*seen, torch.empty(0).set_(storage).item()]


def test_a_recorded_launch_runs_later_and_keeps_its_tensors():
    assert in_child(record_and_replay) == ("_double_kernel", __name__, [1, 2, 4, 8])


def follow(**options):
    hidden = torch.zeros(1, dtype=torch.int32)
    with amdsim.EmulatedDriver("gfx942", **options).activated():
        _follow_kernel[1,](torch.tensor([hidden.data_ptr()]))
    return hidden.item()


def test_only_unbounded_kernels_may_follow_a_stored_pointer():
    assert in_child(follow) == 7
    with pytest.raises(amdsim.Fault, match="_follow_kernel: an access outside the tensors"):
        in_child(follow, bounded=(__name__,))


def hooks():
    kernel, calls, knobs = triton.jit(_double_kernel.fn), mock.Mock(), triton.knobs.runtime
    calls.compiled.return_value = None
    with (
        mock.patch.object(knobs, "jit_post_compile_hook", calls.compiled),
        mock.patch.object(knobs, "kernel_load_end_hook", calls.loaded),
        mock.patch.object(knobs, "launch_enter_hook", calls.entered),
        mock.patch.object(knobs, "launch_exit_hook", calls.left),
        amdsim.emulating("gfx942"),
    ):
        for _ in range(2):
            kernel[1,](torch.ones(1))
    return [name for name, *_ in calls.mock_calls]


def test_tritons_hooks_fire():
    assert in_child(hooks) == ["compiled", "loaded", "entered", "left", "entered", "left"]


def nested():
    with amdsim.emulating("gfx942"):
        with amdsim.emulating("gfx1201"):
            inner = driver.active.get_current_target().arch
        outer = driver.active.get_current_target().arch
    return inner, outer, driver._active


def test_the_previous_driver_is_restored():
    assert in_child(nested) == ("gfx1201", "gfx942", None)


def launch_with_lds(architecture, lds_bytes):
    kernel, x = triton.jit(_double_kernel.fn), torch.ones(1)
    with amdsim.emulating(architecture):
        compiled = kernel.warmup(x, grid=(1,))
        compiled.metadata = compiled.metadata._replace(shared=lds_bytes)
        kernel[1,](x)
    return x.item()


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_triton_refuses_more_lds_than_the_gpu_has(architecture):
    gpu = AMD_GPUS[architecture]
    assert in_child(launch_with_lds, gpu.name, gpu.lds_bytes) == 2
    with pytest.raises(OutOfResources, match="shared memory"):
        in_child(launch_with_lds, gpu.name, gpu.lds_bytes + 1)


def test_it_refuses_to_start_under_the_interpreter():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        amdsim.EmulatedDriver("gfx942")


def test_the_cpu_multiplies_bf16_into_float32_as_a_gpu_does():
    supply_mm_out_dtype()
    x = torch.tensor([[1, 2**-10]], dtype=torch.bfloat16)
    assert torch.mm(x, x.T, out_dtype=torch.float32).item() == 1 + 2**-20
    with pytest.raises(RuntimeError, match="cannot make"):
        torch.mm(x, x.T, out_dtype=torch.float16)
