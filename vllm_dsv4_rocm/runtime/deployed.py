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
from vllm_dsv4_rocm.backends.triton import TRITON
from vllm_dsv4_rocm.compat import triton_launches
from vllm_dsv4_rocm.errors import one_line
from vllm_dsv4_rocm.runtime import tuning
from vllm_dsv4_rocm.runtime.selection import Agree, Refusal, build_runtime
from vllm_dsv4_rocm.runtime.state import Choice, Runtime

ListLaunches = Callable[[settings.Settings], Sequence[Launch]]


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

    def _shipped(self, tiles: Tiles, tables: Iterable[str]) -> Tiles:
        return replace(tiles, **{name: getattr(self.gpu.tiles, name) for name in tables})

    def _listing_problem(self, flags: settings.Settings, into: list[Launch]) -> str | None:
        try:
            into += self.list_launches(flags)
        except Exception as error:  # An edited tile can break a launcher in many ways.
            return f"a launch raised {one_line(error)}"
        return None

    def _kernel_launches(self, case: Case, tiles: Tiles) -> Any:
        args = case.make(Rng(self.device, self.gpu.fnuz_window)).args
        try:
            with triton_launches.held_back() as launches:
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

    def _with(self, found: tuning.Tuning) -> Runtime:
        aiter_lost = [family for family, faster in found.faster.items() if faster == TRITON.name]
        flags = for_layers = replace(self.flags, tiles=found.tiles)
        if "linear" in aiter_lost and flags.backends["linear"] == "auto":
            # Layers join their products only where the flags rule AITER's linears out.
            for_layers = replace(flags, backends={**flags.backends, "linear": TRITON.name})
        launches: list[Launch] = []
        tuned = set(tuning.tuned_tables(self.gpu, found.tiles))
        if not tuned:
            launches += self.list_launches(for_layers)
        elif problem := self.agree(self._listing_problem(for_layers, launches)):
            alone = {name: self._shipped(found.tiles, tuned - {name}) for name in tuned}
            suspects = [
                name
                for name, tiles in alone.items()
                if self._listing_problem(replace(for_layers, tiles=tiles), [])
            ]
            raise self._unsound(problem, found.tiles, suspects)
        gpu = flags.tuned(self.gpu)
        try:
            runtime = build_runtime(flags, self.device, gpu, launches, self.agree, aiter_lost)
        except Refusal as error:
            if not tuned:
                raise
            suspects = self._changing(error.case, found.tiles) if error.case else []
            raise self._unsound(error.reason, found.tiles, suspects) from None
        return replace(runtime, flags=for_layers)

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
) -> Runtime:
    """With this GPU's tuning, if every rank has the same, as far as it passes the self-check."""
    builder, untuned = _Builder(flags, device, gpu, list_launches, agree), tuning.Tuning(gpu.tiles)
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
    if found is not None and (kept.tiles != gpu.tiles or not kept.dropped):
        return replace(runtime, tiles=Choice("tuned", warning or str(path)))
    reason = warning or f"there is no {path}, which `dsv4-rocm tune` writes"
    return replace(runtime, tiles=Choice("shipped", reason))
