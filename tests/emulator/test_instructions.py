"""Hand-written assembly with known answers."""

import numpy as np
import pytest
import torch

from amdsim import formats
from tests.emulator.assembly import bits, run

NAN, INF, LANE = float("nan"), float("inf"), np.arange(64)
SCC_TO_V9 = "s_cselect_b32 s9, 1, 0; v_mov_b32 v8, s8; v_mov_b32 v9, s9"
SDWA = "dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1 src1_sel:DWORD"
ALL_ROWS = "row_mask:0xf bank_mask:0xf"

# The code, the values of v1 and on, and the expected values of v8 and on.
CDNA = [
    ("v_sub_u32_e32 v8, v1, v2", [1, 3], [-2]),
    ("v_lshlrev_b32_e32 v8, v1, v2", [33, 3], [6]),
    ("v_ashrrev_i32_e32 v8, 1, v1", [-8], [-4]),
    ("v_lshlrev_b64 v[8:9], 4, v[1:2]", [0xF0000001, 1], [0x10, 0x1F]),
    ("v_bfe_u32 v8, v1, 4, 4; v_bfe_i32 v9, v1, 4, 4", [0x1E0], [14, -2]),
    ("v_mul_hi_u32 v8, v1, v2; v_mul_hi_i32 v9, v1, v2", [-1, 2], [1, -1]),
    ("v_mul_i32_i24_e32 v8, v1, v2", [0x01FFFFFF, 5], [-5]),
    ("v_add_co_u32 v8, vcc, v1, v3; v_addc_co_u32 v9, vcc, v2, 0, vcc", [-1, 7, 2], [1, 8]),
    ("v_mad_u64_u32 v[8:9], s[8:9], v1, v2, v[3:4]", [1 << 31, 4, 5, 1], [5, 3]),
    ("v_sub_u32_e64 v8, v1, v2 clamp", [1, 3], [0]),
    ("v_ffbh_u32 v8, v1; v_ffbl_b32 v9, v1; v_ffbl_b32 v10, 0", [0x500], [21, 8, -1]),
    ("v_ffbh_i32 v8, v1; v_ffbh_i32 v9, 1; v_ffbh_i32 v10, -1", [-3], [30, 31, -1]),
    ("v_perm_b32 v8, v1, v2, v3", [0x77665544, 0x33221100, 0x000C0307], [0x00003377]),
    ("v_perm_b32 v8, v1, v2, v3", [0x77665544, 0x33228100, 0x0D090805], [0xFF00FF55]),
    ("v_perm_b32 v8, v1, v2, v3", [7, 9, np.tile([0x0C0C0C00, 0x0C0C0C04], 32)], [[9, 7] * 32]),
    ("v_bitop3_b32 v8, v1, v2, v3 bitop3:0x6d", [0xF0, 0xCC, 0xAA], [0xFFFFFF6D]),
    (f"v_mov_b32 v8, -1; v_add_u32_sdwa v8, sext(v1), v2 {SDWA}", [0xFE00, 5], [0x0003FFFF]),
    ("v_add_u16_e32 v8, v1, v2", [0x1FFFF, 2], [1]),
    ("v_fma_f32 v8, v1, v1, -v2", [1 + 2.0**-12, 1 + 2.0**-11], [2.0**-24]),
    ("v_add_f32_e64 v8, -|v1|, 0.5", [-2.0], [-1.5]),
    ("v_max_f32_e32 v8, v1, v2; v_med3_f32 v9, v1, v2, v3", [NAN, 2.0, 3.0], [2.0, 2.0]),
    ("v_maximum3_f32 v8, v2, v1, v2; v_minimum3_f32 v9, v2, v3, v2", [NAN, 2.0, 1.0], [NAN, 1.0]),
    ("v_exp_f32_e32 v8, v1; v_exp_f32_e32 v9, v2", [3.0, -130.0], [8.0, 0.0]),
    ("v_cvt_i32_f32 v8, v1; v_cvt_i32_f32 v9, v2", [-2.7, INF], [-2, 2**31 - 1]),
    ("v_floor_f32 v8, v1; v_ceil_f32 v9, v1; v_rndne_f32 v10, v1", [-2.5], [-3.0, -2.0, -2.0]),
    ("v_frexp_mant_f32 v8, v1; v_frexp_exp_i32_f32 v9, v1", [12.0], [0.75, 4]),
    ("v_cvt_f32_ubyte2 v8, v1", [0x01020304], [2.0]),
    ("v_cvt_f64_f32 v[8:9], v1; v_mul_f64 v[8:9], v[8:9], 0x40080000", [2.0], [0, 0x40180000]),
    ("v_cmp_class_f32 vcc, v1, 4; v_cndmask_b32 v8, 0, 1, vcc", [[-INF, INF] * 32], [[1, 0] * 32]),
    ("v_cvt_pk_bf16_f32 v8, v1, v2", [0x3F808000, 0x3F818000], [0x3F823F80]),
    ("v_pk_mul_f32 v[8:9], v[1:2], v[3:4] op_sel_hi:[1,0]", [2.0, 3.0, 5.0, 7.0], [10.0, 15.0]),
    ("v_pk_add_u16 v8, v1, v2", [0x0001FFFF, 0x00020002], [0x00030001]),
    ("v_fma_mix_f32 v8, v1, v2, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", [0x40000000, 3.0], [7.0]),
    ("v_cvt_scalef32_pk_f32_fp4 v[8:9], v1, 2.0 op_sel:[1,0,0]", [0xF300], [3.0, -12.0]),
    ("v_mov_b32 v8, 0; v_cvt_pk_fp8_f32 v8, v1, v2 op_sel:[0,0,1]", [1.0, 500.0], [0x7F380000]),
    ("v_mov_b32 v8, 0; v_cvt_scalef32_pk_fp8_f32 v8, v1, v2, 2.0", [2.0, -1e3], [0xFE38]),
    (f"s_add_u32 s8, -1, 3; {SCC_TO_V9}", [], [2, 1]),
    (f"s_add_i32 s8, -1, 3; {SCC_TO_V9}", [], [2, 0]),
    (f"s_bfe_i32 s8, 0xf0, 0x40004; {SCC_TO_V9}", [], [-1, 1]),
    (f"s_bcnt1_i32_b64 s8, exec; {SCC_TO_V9}", [], [64, 1]),
    ("v_mbcnt_lo_u32_b32 v8, -1, 0; v_mbcnt_hi_u32_b32 v8, -1, v8", [], [LANE]),
    ("v_readlane_b32 s8, v1, 40; v_mov_b32 v8, s8", [3 * LANE], [120]),
    ("ds_bpermute_b32 v8, v1, v0", [4 * (63 - LANE)], [63 - LANE]),
    ("ds_permute_b32 v8, v1, v0", [LANE // 2 * 4], [np.where(LANE < 32, 2 * LANE + 1, 0)]),
    ("ds_swizzle_b32 v8, v0 offset:swizzle(SWAP,16)", [], [LANE ^ 16]),
    (f"v_mov_b32_dpp v8, v0 quad_perm:[1,0,3,2] {ALL_ROWS}", [], [LANE ^ 1]),
    (
        f"v_mov_b32 v8, -1; v_mov_b32_dpp v8, v0 row_shr:2 {ALL_ROWS}",
        [],
        [np.where(LANE % 16 < 2, -1, LANE - 2)],
    ),
    ("scratch_store_dword off, v0, off offset:12; scratch_load_dword v8, v1, off", [12], [LANE]),
    ("global_load_sbyte v8, v15, s[4:5] offset:1", [0xFE00], [-2]),
]
RDNA = [
    ("v_mov_b32 v8, v1; v_dual_mov_b32 v8, v2 :: v_dual_mov_b32 v9, v8", [1, 2], [2, 1]),
    ("v_mov_b32 v8, -1; v_add_nc_u16 v8.h, v1.l, v1.h", [0x00020003], [0x0005FFFF]),
    (
        "v_mov_b32 v8, 0; v_cmpx_gt_u32_e32 3, v0; v_mov_b32 v8, 1; s_mov_b32 exec_lo, -1",
        [],
        [LANE[:32] < 3],
    ),
    ("v_permlanex16_b32 v8, v0, 0x76543210, 0xfedcba98", [], [LANE[:32] ^ 16]),
]


@pytest.mark.parametrize(
    ("architecture", "body", "inputs", "expected"),
    [
        pytest.param(architecture, *row, id=row[0])
        for architecture, rows in (("gfx950", CDNA), ("gfx1100", RDNA))
        for row in rows
    ],
)
def test_known_answer(architecture, body, inputs, expected):
    for got, wanted in zip(run(body, *inputs, on=architecture), expected, strict=False):
        np.testing.assert_array_equal(got, bits(wanted))


@pytest.mark.parametrize(
    ("dialect", "dtype"),
    [(formats.OCP, torch.float8_e4m3fn), (formats.FNUZ, torch.float8_e4m3fnuz)],
    ids=["ocp", "fnuz"],
)
def test_fp8_agrees_with_pytorch(dialect, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(dialect.values, codes.view(dtype).float())
    # Every BF16 in range, which includes each tie.
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = x[x.abs() <= torch.finfo(dtype).max]
    np.testing.assert_array_equal(dialect.encode(x.numpy(), False), x.to(dtype).view(torch.uint8))


@pytest.mark.parametrize(
    ("architecture", "word", "expected"),
    [
        ("gfx942", "WORD_0", [1.0, -240.0]),
        ("gfx942", "WORD_1", [2.0**-10, 0.0]),
        ("gfx950", "WORD_1", [2.0**-9, 0.0]),
    ],
)
def test_a_pair_of_fp8_widens_in_the_gpus_own_format(architecture, word, expected):
    got = run(f"v_cvt_pk_f32_fp8_sdwa v[8:9], v1 src0_sel:{word}", 0x0001FF40, on=architecture)
    assert got.view("f4")[:2, 0].tolist() == expected


def test_mfma_follows_the_manuals_layout():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16))
    # Lane l holds row l % 16 of A and column l % 16 of B, at four depths from 4 * (l // 16).
    depths, line = LANE // 16 * 4 + np.arange(4)[:, None], LANE % 16
    words = [x.T.astype("f2", order="C").view("u4").T for x in (a[line, depths], b[depths, line])]
    got = run("v_mfma_f32_16x16x16_f16 v[8:11], v[1:2], v[3:4], 1.0", *words[0], *words[1])
    np.testing.assert_array_equal(got.view("f4"), (a @ b + 1)[depths, line])


def test_a_scaled_mfma_pairs_fp4_and_fp8_at_the_same_depths():
    # FP4 A is 1 at depths 32 to 63, which lanes 16 to 31 hold, with a scale of 4 in byte 1.
    ones, scales = np.where(LANE // 16 == 1, 0x22222222, 0), np.where(LANE // 16 == 1, 129 << 8, 0)
    # FP8 B has those depths in the first four registers of lanes 32 to 63. It is 2 there, or 1.
    twos = np.where(LANE >= 32, 0x40404040, 0x38383838)
    body = "; ".join(
        [
            *(f"v_mov_b32 v{24 + i}, v1" for i in range(4)),
            *(f"v_mov_b32 v{16 + i}, {'v2' if i < 4 else '0x38383838'}" for i in range(8)),
            "v_mfma_scale_f32_16x16x128_f8f6f4 v[8:11], v[24:27], v[16:23], 0, v3, v4"
            " op_sel:[1,0,0] op_sel_hi:[0,0,0] cbsz:4",
        ]
    )
    assert (run(body, ones, twos, scales, 127, on="gfx950").view("f4") == 32 * 4 * 2).all()


@pytest.mark.parametrize(("architecture", "expected"), [("gfx90a", 0), ("gfx942", 16 * 2.0**-24)])
def test_only_gfx90a_flushes_the_matrix_units_subnormals(architecture, expected):
    tiny, one = 0x00010001, 0x3C003C00
    body = "v_mfma_f32_16x16x16f16 v[8:11], v[1:2], v[3:4], 0"
    assert (run(body, tiny, tiny, one, one, on=architecture).view("f4") == expected).all()


def test_lanes_and_waves_leave_a_loop_at_different_times():
    sum_down = """
        v_mov_b32 v8, 0
        .LBB0_1:
        v_cmp_lt_u32 vcc, 0, v1; s_and_saveexec_b64 s[8:9], vcc; s_cbranch_execz .LBB0_2
        v_add_u32 v8, v8, v1; v_add_u32 v1, -1, v1; s_branch .LBB0_1
        .LBB0_2:
        s_mov_b64 exec, -1
    """
    n = np.arange(128)
    np.testing.assert_array_equal(run(sum_down, n, waves=2)[0], n * (n + 1) // 2)


def test_lanes_take_turns_in_an_atomic():
    body = "ds_write_b32 v1, v1; ds_add_rtn_u32 v8, v1, v2; ds_read_b32 v9, v1"
    before, after, *_ = run(body, 0, 3, lds_bytes=4)
    assert sorted(before) == list(3 * LANE) and (after == 192).all()
