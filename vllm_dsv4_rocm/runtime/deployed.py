"""An engine's runtime: with each tuned table that is sound, and shipped ones for the rest."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dsv4_kernels.cases import Case, Rng
from dsv4_kernels.cases.served import Launch
from dsv4_kernels.gpus import Gpu
from dsv4_kernels.registry import OPS
from dsv4_kernels.tiles import Tiles
from vllm_dsv4_rocm import compat, settings
from vllm_dsv4_rocm.compat import triton_jit
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.runtime.selection import Agree, Fallback, ListLaunches, Refusal, build_runtime
from vllm_dsv4_rocm.runtime.state import Choice, Runtime


class _Unsound(Exception):
    """All ranks raise it together. The text completes "with it, ..."."""

    def __init__(self, problem: str, tables: Sequence[str]) -> None:
        super().__init__(problem)
        self.tables = tables


@dataclass(frozen=True)
class _Builder:
    flags: settings.Settings
    device: torch.device
    gpu: Gpu
    list_launches: ListLaunches
    agree: Agree
    check_layers: Callable[[Runtime], Runtime]

    def _shipped(self, tiles: Tiles, tables: Iterable[str]) -> Tiles:
        return replace(tiles, **{name: getattr(self.gpu.tiles, name) for name in tables})

    def _listing_problem(self, runtime: Runtime, into: list[Launch]) -> str | None:
        try:
            into += self.list_launches(runtime)
        except Exception as error:  # An edited tile can break a launcher in many ways.
            return f"a launch raised {one_line(error)}"
        return None

    def _kernel_launches(self, case: Case, tiles: Tiles) -> Any:
        args = case.make(Rng(self.device, self.gpu.fnuz_window)).args
        try:
            with triton_jit.held_back() as launches:
                OPS[case.op].triton(replace(self.gpu, tiles=tiles), *args)
        except Exception as error:  # As above. It is an outcome like any other here.
            return one_line(error)
        return [launch.described() for launch in launches]

    def _changing(self, case: Case, tiles: Tiles) -> list[str]:
        """The tuned tables without which `case` would launch something else."""
        launched = self._kernel_launches(case, tiles)
        return [
            name
            for name in tuning.tuned_tables(self.gpu, tiles)
            if self._kernel_launches(case, self._shipped(tiles, [name])) != launched
        ]

    def _unsound(self, problem: str, tiles: Tiles, suspects: Sequence[str]) -> _Unsound:
        """Only a rank that failed has suspects. With none at all, every tuned table is one."""
        named = re.findall(r"\w+", self.agree(" ".join(suspects) or None) or "")
        tuned = list(tuning.tuned_tables(self.gpu, tiles))
        return _Unsound(problem, [name for name in tuned if name in named] or tuned)

    def _launches(self, runtime: Runtime) -> Sequence[Launch]:
        tiles, launches = runtime.gpu.tiles, list[Launch]()
        if not (tuned := set(tuning.tuned_tables(self.gpu, tiles))):
            return self.list_launches(runtime)
        if problem := self.agree(self._listing_problem(runtime, launches)):
            alone = {
                name: replace(self.gpu, tiles=self._shipped(tiles, tuned - {name}))
                for name in tuned
            }
            suspects = [
                name
                for name, gpu in alone.items()
                if self._listing_problem(replace(runtime, gpu=gpu), [])
            ]
            raise self._unsound(problem, tiles, suspects)
        return launches

    def _with(self, found: tuning.Tuning) -> Runtime:
        hardware = self.device, replace(self.gpu, tiles=found.tiles)
        try:
            return build_runtime(
                self.flags, *hardware, self._launches, self.agree, found.faster, self.check_layers
            )
        except Refusal as error:
            if not tuning.tuned_tables(self.gpu, found.tiles):
                raise
            suspects = self._changing(error.case, found.tiles) if error.case else []
            raise self._unsound(error.reason, found.tiles, suspects) from None

    def build(self, found: tuning.Tuning) -> tuple[Runtime, tuning.Tuning]:
        """Also what is left of the tuning. A failure with no tuned table left stops start-up."""
        while True:
            try:
                return self._with(found), found
            except _Unsound as unsound:
                dropped = dict.fromkeys(unsound.tables, f"with it, {unsound}")
                tiles = self._shipped(found.tiles, dropped)
                found = replace(found, tiles=tiles, dropped={**found.dropped, **dropped})


def build_deployed_runtime(
    flags: settings.Settings,
    device: torch.device,
    gpu: Gpu,
    list_launches: ListLaunches,
    agree: Agree = lambda problem: problem,
    check_layers: Callable[[Runtime], Runtime] = lambda runtime: runtime,
) -> Runtime:
    """With this GPU's tuning, if every rank has the same, as far as it passes the self-check."""
    builder = _Builder(flags, device, gpu, list_launches, agree, check_layers)
    untuned = tuning.Tuning(gpu.tiles)
    if gpu.interpreted:
        return builder.build(untuned)[0]
    path = tuning.path_for(flags.tuning_folder, gpu)
    found, warning = tuning.find(flags.tuning_folder, flags.tuning_is_named, gpu)
    # `agree` gives a text back unchanged only if all ranks passed the same.
    mine = "no tuning" if found is None else found.digest()
    if agree(mine) != mine:
        found = None
        warning = warning or (
            f"{path} is not the same for every rank, so none uses it. Copy one file to all nodes."
        )
    runtime, kept = builder.build(found or untuned)
    warning = kept.losses(path) or warning
    if warning is not None:
        compat.logger().warning("%s", warning)
    choice = Fallback if kept.dropped else Choice
    if found is not None and (kept.tiles != gpu.tiles or not kept.dropped):
        return replace(runtime, tiles=choice("tuned", warning or str(path)))
    reason = warning or f"there is no {path}, which `dsv4-rocm tune` writes"
    return replace(runtime, tiles=choice("shipped", reason))
