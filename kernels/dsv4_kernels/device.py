"""What each GPU architecture can do. Launchers take one of these as `target`."""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from dsv4_kernels import interpreter, tiles
from dsv4_kernels.tiles import Table, Tile

Fp8Dialect = Literal["ocp", "fnuz"]


@dataclass(frozen=True)
class Target:
    """The compile-time switches and tile sizes of one architecture."""

    name: str
    compute_units: int
    tiles: Table = field(repr=False, hash=False)
    fp8_dot: Fp8Dialect | None = None
    """The dialect that the matrix unit multiplies, if any."""
    fp8_casts: bool = False
    """One instruction converts OCP FP8. Elsewhere integer arithmetic is cheaper."""
    fp4_dot: bool = False
    fnuz_window: bool = False
    """vLLM stores the window cache as fnuz here."""
    lds_bytes: int = 64 * 1024

    @property
    def interpreted(self) -> bool:
        """There is no GPU, and kernels can run only in Triton's interpreter."""
        return self.tiles is tiles.INTERPRETER

    def tile(self, kernel: str, rows: int) -> Tile:
        """The launch options of `kernel` for a batch of `rows`."""
        return next(tile for most, tile in self.tiles[kernel].items() if rows <= most)


AMD_TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", 104, tiles.CDNA),
        Target("gfx942", 304, tiles.CDNA, "fnuz", fnuz_window=True),
        Target("gfx950", 256, tiles.CDNA, "ocp", True, fp4_dot=True, lds_bytes=160 * 1024),
        Target("gfx1100", 48, tiles.RDNA),
        Target("gfx1151", 20, tiles.RDNA),
        Target("gfx1201", 32, tiles.RDNA, "ocp"),
    )
}
# Hopper's FP8 product keeps about 14 bits of its sums, too few for the indexer's tolerance.
HOPPER = Target("sm_90", 132, tiles.HOPPER, None, True, lds_bytes=227 * 1024)
INTERPRETER = Target("interpreter", 4, tiles.INTERPRETER)


@functools.cache
def detect(device: torch.device) -> Target:
    """The target of a device. An unknown GPU gets the paths that need no special hardware."""
    if device.type == "cpu":
        interpreter.mend()
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = gpu.gcnArchName.partition(":")[0]
        table = tiles.CDNA if name.startswith("gfx9") else tiles.RDNA
        known = AMD_TARGETS.get(name, Target(name, 0, table))
    else:
        name = f"sm_{gpu.major}{gpu.minor}"
        known = HOPPER if name == HOPPER.name else Target(name, 0, tiles.RDNA)
    return replace(known, compute_units=gpu.multi_processor_count)


def rehearse(target: Target, device: torch.device) -> Target:
    """Adapt `target` so that its code paths, tiles and dialects run on another device.

    Only what the device cannot execute changes: it takes the path of a GPU without FP8.
    """
    actual = detect(device)
    if device.type == "cpu":
        # The interpreter runs programs one by one, so work is not split to fill a GPU.
        return replace(target, compute_units=actual.compute_units)
    return replace(
        target,
        fp8_dot=target.fp8_dot if target.fp8_dot == actual.fp8_dot else None,
        fp8_casts=target.fp8_casts and actual.fp8_casts,
    )
