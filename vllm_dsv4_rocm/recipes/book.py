"""The recipes in recipes.toml."""

import tomllib
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from vllm_dsv4_rocm.expert_parallel.preflight import ARCHITECTURES


@dataclass(frozen=True)
class Recipe:
    about: str
    flags: dict[str, str | bool]
    env: dict[str, str] = field(default_factory=dict)
    instinct: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)
    """The pinned revision of each hub model."""
    concurrency: int | None = None
    on_cpu: bool = False
    host_network: bool = False

    def variables(self, architecture: str | None) -> dict[str, str]:
        return self.env | (self.instinct if architecture in ARCHITECTURES else {})


def _fields(tables: dict[str, Any], name: str) -> dict[str, Any]:
    own = dict(tables[name])
    base = _fields(tables, own.pop("extends")) if "extends" in own else {}
    return base | {
        key: base.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in own.items()
    }


def load() -> dict[str, Recipe]:
    tables = tomllib.loads(resources.files(__package__).joinpath("recipes.toml").read_text())
    return {name: Recipe(**_fields(tables, name)) for name in tables}
