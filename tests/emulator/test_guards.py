"""What the emulator refuses, and how it shows a read of what was never written."""

import re

import numpy as np
import pytest

from amdsim import Fault, Unsupported
from amdsim.memory import POISON
from tests.emulator.assembly import run

LANE = np.arange(64)
DESCRIPTOR = "s_mov_b64 s[8:9], s[4:5]; s_mov_b32 s10, {bytes}"
READ_OTHER_WAVE = """
    ds_write_b32 v15, v0
    {between}
    v_xor_b32 v1, 0x400, v15
    ds_read_b32 v8, v1
"""


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("v_cubeid_f32 v8, v1, v2, v3", "the instruction v_cubeid_f32"),
        ("v_pk_invented_f16 v8, v1, v2", "the instruction v_pk_invented_f16"),
        ("ds_append v8", "the instruction ds_append"),
        ("buffer_load_format_x v8, v1, s[8:11], 0", "the instruction buffer_load_format_x"),
        ("v_mfma_f32_32x32x4f16 v[0:31], v[1:2], v[3:4], 0", "the instruction v_mfma_f32_32x32x4"),
        ("s_cbranch_cdbgsys .LBB0_1", "the instruction s_cbranch_cdbgsys"),
        ("s_endpgm; s_trap 2", "the instruction s_trap"),
        ("v_mov_b32 v8, src_shared_base", "the operand src_shared_base"),
        ("v_mov_b32 flat_scratch_lo, 0", "the operand flat_scratch_lo"),
        ("v_add_f32 v8, v1", "v_add_f32 with 2 operands"),
        ("v_add_f32_e64 v8, v1, v2 mul:2", "the modifier mul"),
        ("ds_read_b32 v8, v1 gds", "the modifier gds"),
        ("v_mov_b32_dpp v8, v1 wave_rol:1 row_mask:0xf bank_mask:0xf", "the modifier wave_rol"),
    ],
)
def test_the_unknown_is_named(body, named):
    with pytest.raises(Unsupported, match=f"^example: {re.escape(named)}"):
        run(body)


def test_an_unknown_architecture_is_named():
    with pytest.raises(Unsupported, match="gfx908"):
        run("", on="gfx908")


@pytest.mark.parametrize(
    ("access", "last", "where"),
    [
        ("global_load_dword v8, v1, s[4:5]", 1020, "the tensors"),
        ("global_store_dwordx2 v1, v[2:3], s[4:5]", 1016, "the tensors"),
        ("global_atomic_add v1, v2, s[4:5]", 1020, "the tensors"),
        ("buffer_load_dword v8, v1, s[8:11], 0 offen", 1020, "the tensors"),
        ("ds_read_b32 v8, v1", 60, "the workgroup's LDS"),
        ("ds_write_b64 v1, v[2:3]", 56, "the workgroup's LDS"),
        ("ds_read2_b32 v[8:9], v1 offset1:2", 52, "the workgroup's LDS"),
        ("scratch_load_dword v8, v1, off", 12, "scratch"),
    ],
)
def test_one_lane_one_byte_too_far_is_a_fault(access, last, where):
    body = f"{DESCRIPTOR.format(bytes=4096)}; {access}"
    run(body, np.where(LANE == 37, last, 0), lds_bytes=64)
    with pytest.raises(Fault, match=re.escape(f"example: an access outside {where}: {access}")):
        run(body, np.where(LANE == 37, last + 1, 0), lds_bytes=64)


def test_an_access_before_a_tensor_is_a_fault():
    with pytest.raises(Fault, match="outside the tensors"):
        run("global_load_ubyte v8, v15, s[4:5] offset:-1")


def test_idle_lanes_may_hold_any_address():
    body = "s_mov_b64 exec, 1; global_load_dword v8, v1, s[4:5] offset:4; s_mov_b64 exec, -1"
    assert list(run(body, LANE << 20, 7)[0]) == [7] + [POISON] * 63


def test_lanes_past_a_buffers_size_read_zero():
    body = f"{DESCRIPTOR.format(bytes=32)}; buffer_load_dword v8, v15, s[8:11], 0 offen"
    assert list(run(body, 7)[0]) == [7, 7] + [0] * 62


def test_more_lds_than_the_gpu_has_is_a_fault():
    run("", on="gfx950", lds_bytes=65540)
    with pytest.raises(Fault, match="65540 bytes of LDS"):
        run("", on="gfx942", lds_bytes=65540)


@pytest.mark.parametrize(
    "body",
    ["", "v_mov_b32 v8, s20", "ds_read_b32 v8, v1", "scratch_load_dword v8, off, off"],
    ids=["vector register", "scalar register", "LDS", "scratch"],
)
def test_what_was_never_written_is_nan(body):
    result = run(body, lds_bytes=4)[0].copy()
    assert np.isnan(result.view("f4")).all() and np.isnan(result.view("f2")).all()


@pytest.mark.parametrize(("outstanding", "expected"), [(2, POISON), (1, 7)])
def test_a_load_into_lds_is_poison_until_a_wait_covers_it(outstanding, expected):
    body = f"""
        s_mov_b32 m0, 0
        global_load_lds_dword v15, s[4:5]
        global_load_dword v9, v15, s[4:5]
        s_waitcnt vmcnt({outstanding})
        ds_read_b32 v8, v2
    """
    assert (run(body, 7, 4 * LANE, on="gfx950", lds_bytes=256)[0] == expected).all()


def test_only_tritons_address_drops_a_load_into_lds():
    def after(load, address):
        body = f"""
            {DESCRIPTOR.format(bytes=1024)}
            ds_write_b32 v2, v3
            s_mov_b32 m0, {address}
            {load}
            s_waitcnt vmcnt(0)
            ds_read_b32 v8, v2
        """
        return set(run(body, 7, 4 * LANE, 5, on="gfx950", lds_bytes=256)[0])

    by_buffer = "buffer_load_dword v15, s[8:11], 0 offen lds"
    assert after(by_buffer, "0") == {7}
    assert after(by_buffer, "0x7fffffff") == {5}
    for load, address in (by_buffer, "4"), ("global_load_lds_dword v15, s[4:5]", "0x7fffffff"):
        with pytest.raises(Fault, match="outside the workgroup's LDS"):
            after(load, address)


@pytest.mark.parametrize("order", ["together", "forward", "backward"])
def test_a_barrier_orders_the_waves(order):
    got = run(READ_OTHER_WAVE.format(between="s_barrier"), waves=2, lds_bytes=2048, order=order)
    np.testing.assert_array_equal(got[0], np.arange(128) ^ 64)


@pytest.mark.parametrize(
    ("order", "too_early"),
    [("together", [False, False]), ("forward", [True, False]), ("backward", [False, True])],
)
def test_waves_that_take_turns_expose_a_missing_barrier(order, too_early):
    got = run(READ_OTHER_WAVE.format(between=""), waves=2, lds_bytes=2048, order=order)
    assert list(got[0, ::64] == POISON) == too_early
