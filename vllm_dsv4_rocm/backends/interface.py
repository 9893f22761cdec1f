"""What start-up and `doctor` need to know about a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dsv4_kernels.gpus import Gpu

if TYPE_CHECKING:
    from dsv4_kernels.cases import Case

FAMILIES = ("kv_insert", "compressor", "indexer", "sparse_mla", "mhc", "linear", "moe")
"""Those of `dsv4_kernels.registry`, which takes seconds to import. Each has a flag."""

Functions = dict[str, Callable[..., Any]]
Check = tuple["Case", Callable[..., Any]]
"""A case, and the function that must pass it."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    families: tuple[str, ...]
    unavailable: Callable[[str, Gpu], str | None]
    """For a family, why the backend cannot run here, if it cannot."""
    ops: Callable[[str, Gpu], Functions]
    """The ops of a family that it implements. Triton serves the others."""
    own_checks: Callable[[str, Gpu, Sequence["Case"]], list[Check]] | None = None
    """For a backend that takes few shapes: its checks, given the family's served cases."""
    is_automatic: Callable[[Gpu, bool], bool]
    """Whether `auto` tries it, given the GPU and VLLM_ROCM_USE_AITER."""
    preference: int = 0
    """`auto` tries the highest first."""
    doctor_checks_unasked: bool = True

    def checks(
        self, family: str, gpu: Gpu, cases: Sequence["Case"], served: Sequence["Case"]
    ) -> list[Check]:
        """Those of `cases` that fall to this backend, unless it has its own."""
        from dsv4_kernels.registry import OPS

        if self.own_checks is not None:
            return self.own_checks(
                family, gpu, [case for case in served if OPS[case.op].family == family]
            )
        functions = self.ops(family, gpu)
        return [(case, functions[case.op]) for case in cases if case.op in functions]
