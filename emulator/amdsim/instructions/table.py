"""What each instruction computes, for those that treat every lane alike.

Importing `integers`, `floats` and `scalars` fills the table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]
"""From arrays of sources to an array, or to a tuple of them for several results."""

SCC = "scc"
"""The scalar condition code, which no operand names."""
OLD = "old:"
"""Before a kind: the source is the destination, which the text names only once."""


class Operation(NamedTuple):
    results: list[str]
    sources: list[str]
    function: Function


OPERATIONS: dict[str, Operation] = {}


def define(names: str, signature: str, function: Function) -> None:
    """`signature` lists the kinds of results and sources in order: "u32 mask = u32 u32".

    Results are cast to their kinds, so a function may compute in a wider type.
    """
    results, sources = (side.split() for side in signature.split("="))
    for name in names.split():
        if name in OPERATIONS:
            raise ValueError(f"{name} is defined twice")
        OPERATIONS[name] = Operation(results, sources, function)
