"""The table of GPUs: what each can do, and its tiles. This module needs no torch."""

from dataclasses import dataclass, field, replace
from typing import Literal

from dsv4_kernels import tiles
from dsv4_kernels.tiles import Tile, Tiles

Fp8Format = Literal["ocp", "fnuz"]

GPUS_PER_NODE = 8
MAX_SPLIT_KV_ROWS = 20_400
"""Scratch has room for this many partial outputs of decode attention: one a head and split."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """Launchers take one, so that any GPU's code path can be compiled or run anywhere."""

    name: str
    compute_units: int
    tiles: Tiles = field(repr=False, hash=False)
    chiplets: int = 1
    """How many parts of the GPU have an L2 cache of their own."""
    wave_size: int = 32
    lds_bytes: int = 64 * 1024
    fp8_gemm: Fp8Format | None = None
    """The FP8 format that the matrix unit multiplies, if any."""
    fp8_dot: Fp8Format | None = None
    """The same, if its sums are precise enough for the indexer."""
    fp8_casts: bool = False
    """Whether one instruction converts OCP FP8. Elsewhere integer arithmetic is cheaper."""
    fp4_dot: bool = False
    flushes_fp16: bool = False
    """Whether the matrix unit reads FP16's subnormals as zero."""
    fnuz_window: bool = False
    """Whether vLLM stores the window cache as fnuz here."""
    aiter_families: tuple[str, ...] = ()
    """The families of ops for which vLLM uses AITER here."""
    has_deepep: bool = False
    forks_in_pieces: bool = True
    """Whether piecewise graphs may use side streams. vLLM's crashed on gfx942 (vllm#57288)."""
    has_flydsl: bool = False
    amd_compiler: bool = True
    """Whether Triton's AMD compiler builds the kernels. An NVIDIA GPU can run AMD's code paths."""
    interpreted: bool = False
    """There is no GPU, and kernels can run only in Triton's interpreter."""

    def __post_init__(self) -> None:
        for tile in (*self.tiles.paged_few_heads.values(), *self.tiles.paged_many_heads.values()):
            if self.compute_units * tile.programs_per_cu * tile.block_h > MAX_SPLIT_KV_ROWS:
                raise ValueError(f"{tile}: on {self.name} its splits outgrow the reserved scratch")

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def is_instinct(self) -> bool:
        """CDNA, which also has twice the registers of a Radeon."""
        return self.wave_size == 64

    @property
    def fnuz_casts(self) -> bool:
        """Whether one instruction converts fnuz FP8."""
        return self.fp8_dot == "fnuz"

    def launch_options(self, tile: Tile) -> dict[str, int]:
        """What Triton needs to know of a tile. NVIDIA's compiler refuses AMD's options."""
        options = {"num_warps": tile.num_warps}
        if self.amd_compiler:
            options["waves_per_eu"] = tile.waves_per_eu
            if self.is_instinct:
                options |= {"matrix_instr_nonkdim": tile.matrix_instr_nonkdim, "kpack": tile.kpack}
        return options


_ROWS = (
    Gpu(name="gfx90a", compute_units=104, tiles=tiles.GFX90A, wave_size=64, flushes_fp16=True),
    Gpu(
        name="gfx942",
        compute_units=304,
        tiles=tiles.GFX942,
        chiplets=8,
        wave_size=64,
        fp8_gemm="fnuz",
        fp8_dot="fnuz",
        fnuz_window=True,
        aiter_families=("linear", "mhc", "indexer"),
        forks_in_pieces=False,
        has_deepep=True,
        has_flydsl=True,
    ),
    Gpu(
        name="gfx950",
        compute_units=256,
        tiles=tiles.GFX950,
        chiplets=8,
        wave_size=64,
        lds_bytes=160 * 1024,
        fp8_gemm="ocp",
        fp8_dot="ocp",
        fp8_casts=True,
        fp4_dot=True,
        aiter_families=("linear", "mhc", "indexer", "sparse_mla", "moe"),
        has_deepep=True,
        has_flydsl=True,
    ),
    Gpu(name="gfx1100", compute_units=48, tiles=tiles.GFX11),
    Gpu(name="gfx1151", compute_units=20, tiles=tiles.GFX11),
    Gpu(name="gfx1201", compute_units=32, tiles=tiles.GFX12, fp8_gemm="ocp", fp8_dot="ocp"),
)
AMD_GPUS = {gpu.name: gpu for gpu in _ROWS}

# It has no `fp8_dot`: Hopper's FP8 sums keep about 14 bits. Where keys or queries have outliers,
# a few logits in 100,000 then miss the indexer's tolerance, by up to three times.
HOPPER = Gpu(
    name="sm_90",
    compute_units=132,
    tiles=tiles.HOPPER,
    lds_bytes=227 * 1024,
    fp8_gemm="ocp",
    fp8_casts=True,
    amd_compiler=False,
)
INTERPRETER = Gpu(
    name="interpreter",
    compute_units=4,
    tiles=tiles.INTERPRETER,
    amd_compiler=False,
    interpreted=True,
)


def find(name: str) -> Gpu:
    """An unlisted GPU gets the code paths that need no special hardware."""
    if known := (AMD_GPUS | {HOPPER.name: HOPPER}).get(name):
        return known
    like = AMD_GPUS["gfx90a" if name.startswith("gfx9") else "gfx1100"]
    return replace(like, name=name, amd_compiler=name.startswith("gfx"))
