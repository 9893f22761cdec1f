"""Every `VLLM_DSV4_ROCM_*` flag. No other module reads one."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_dsv4_rocm import compat
from vllm_dsv4_rocm.backends import BACKENDS
from vllm_dsv4_rocm.backends.interface import FAMILIES
from vllm_dsv4_rocm.errors import SetupError

PREFIX = "VLLM_DSV4_ROCM_"

_SPELLINGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), "1"),
    **dict.fromkeys(("false", "f", "no", "n", "off"), "0"),
}

_WISHES = {"auto": None, "0": False, "1": True}

BACKEND_CHOICES = {
    family: ("auto", *(name for name, backend in BACKENDS.items() if family in backend.families))
    for family in FAMILIES
}
CHOICES = {
    "enable": ("1", "0"),
    "woa_bmm": ("1", "0"),
    "multi_stream": ("auto", "0", "1"),
    "fp8_activations": ("auto", "0", "1"),
    "share_indexer": ("auto", "0", "1"),
    "share_tokens": ("auto", "0", "1"),
    "self_check": ("1", "0"),
    "cpu": ("0", "1"),
    "untested_vllm": ("0", "1"),
    **BACKEND_CHOICES,
}
"""Each flag's values, the default first."""


def variable(flag: str) -> str:
    return PREFIX + flag.upper()


_FLAGS = (*CHOICES, "tuning")
"""The last takes a folder."""
VARIABLES = tuple(map(variable, _FLAGS))


@dataclass(frozen=True)
class Settings:
    enable: bool
    woa_bmm: bool
    multi_stream: bool | None
    """None times both ways at start-up."""
    fp8_activations: bool | None
    """None uses them wherever the matrix unit multiplies FP8."""
    share_indexer: bool | None
    share_tokens: bool | None
    """Among tensor-parallel ranks. None times their links at start-up."""
    self_check: bool
    cpu: bool
    aiter: bool
    """Whether vLLM's own VLLM_ROCM_USE_AITER is on."""
    backends: Mapping[str, str]
    """The requested backend of each family of ops."""
    tuning_folder: Path
    tuning_is_named: bool
    """Whether the user chose that folder."""


def _read(flag: str, environment: Mapping[str, str]) -> str:
    given, choices = environment.get(variable(flag), ""), CHOICES[flag]
    value = given.strip().lower() or choices[0]
    value = _SPELLINGS.get(value, value)
    if value not in choices:
        raise SetupError(f"{variable(flag)}={given!r} is not valid. Choose {', '.join(choices)}.")
    return value


def is_on(switch: str) -> bool:
    """One flag alone, for code that runs for every model. The others are for ours to check."""
    return _read(switch, os.environ) == "1"


def require_supported_vllm() -> None:
    """For commands, which exist to run our model."""
    if (problem := compat.unsupported_vllm()) and not is_on("untested_vllm"):
        raise SetupError(
            f"{problem} Install that release, or set {variable('untested_vllm')}=1 to try this one."
        )


def values(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Each flag's value, as `CHOICES` spells it. An empty variable means the default."""
    return {flag: _read(flag, environment) for flag in CHOICES}


def _tuning_folder(environment: Mapping[str, str]) -> Path:
    """By default it lies in vLLM's own cache, which deployments already keep."""
    cache = Path(environment.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    usual = Path(environment.get("VLLM_CACHE_ROOT") or cache, "dsv4_rocm_tuning")
    # `Path.expanduser` raises for a user who has no home, as in some containers.
    return Path(os.path.expanduser(environment.get(variable("tuning")) or usual))  # noqa: PTH111


def load(environment: Mapping[str, str] = os.environ) -> Settings:
    given = values(environment)
    return Settings(
        enable=given["enable"] == "1",
        woa_bmm=given["woa_bmm"] == "1",
        multi_stream=_WISHES[given["multi_stream"]],
        fp8_activations=_WISHES[given["fp8_activations"]],
        share_indexer=_WISHES[given["share_indexer"]],
        share_tokens=_WISHES[given["share_tokens"]],
        self_check=given["self_check"] == "1",
        cpu=given["cpu"] == "1",
        aiter=environment.get("VLLM_ROCM_USE_AITER", "").lower() in ("1", "true"),
        backends={family: given[family] for family in BACKEND_CHOICES},
        tuning_folder=_tuning_folder(environment),
        tuning_is_named=bool(environment.get(variable("tuning"))),
    )


def misspellings(environment: Mapping[str, str] = os.environ) -> list[str]:
    """A warning for each variable that has our prefix and is no flag."""
    warnings = []
    for name in sorted(environment):
        if name.startswith(PREFIX) and name not in VARIABLES:
            (nearest,) = difflib.get_close_matches(name[len(PREFIX) :].lower(), _FLAGS, 1, 0)
            warnings.append(f"{name} is ignored. Did you mean {variable(nearest)}?")
    return warnings
