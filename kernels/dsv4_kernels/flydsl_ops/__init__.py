"""Ops written in FlyDSL, an optional dependency that loads only once it is chosen."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from dsv4_kernels.device import Target

ARCHITECTURES = ("gfx942", "gfx950")


def problem(target: Target) -> str | None:
    """Why these ops cannot run here, if they cannot."""
    if target.name not in ARCHITECTURES:
        return f"the FlyDSL kernel is for {' and '.join(ARCHITECTURES)}, not {target.name}"
    if importlib.util.find_spec("flydsl") is None:
        return "FlyDSL is not installed (it is the extra `flydsl`)"
    return None


def ops(target: Target) -> dict[str, Callable[..., Any]]:
    from dsv4_kernels.flydsl_ops.kv_insert import kv_insert

    return {"kv_insert": functools.partial(kv_insert, target=target)}
