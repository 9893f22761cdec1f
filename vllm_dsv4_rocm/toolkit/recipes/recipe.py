"""The recipes in recipes.toml."""

import tomllib
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from dsv4_kernels import gpus


@dataclass(frozen=True)
class Recipe:
    about: str
    flags: dict[str, str | bool]
    env: dict[str, str] = field(default_factory=dict)
    aiter_env: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)
    """The pinned revision of each hub model."""
    concurrency: int | None = None
    on_cpu: bool = False
    host_network: bool = False

    def variables(self, architecture: str | None) -> dict[str, str]:
        has_aiter = architecture is not None and gpus.find(architecture).aiter_families
        return self.env | self.aiter_env if has_aiter else dict(self.env)


def _fields(tables: dict[str, Any], name: str) -> dict[str, Any]:
    own = dict(tables[name])
    base = _fields(tables, own.pop("extends")) if "extends" in own else {}
    return base | {
        key: base.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in own.items()
    }


def load_recipes() -> dict[str, Recipe]:
    tables = tomllib.loads(resources.files(__package__).joinpath("recipes.toml").read_text())
    return {name: Recipe(**_fields(tables, name)) for name in tables}
