"""A run's results, as results.json holds them."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.toolkit.folders import RESULTS

FORMAT = 2
"""Format 1 has no `format` and no `ranks`, and its rows end at `note`."""
MAX_DIFFERENCE = 0.2
"""Between two right runs' median log-probabilities. Flipped experts give about 0.1."""
_REMEDY = "Name a folder that `bench` wrote."


@dataclass
class Result:
    group: str
    shape: str
    floor_us: float
    ours_us: float | None = None
    """None if our result was wrong or could not be had."""
    vllm_us: float | None = None
    note: str = ""
    peer: str = ""
    """What `vllm_us` timed."""
    stands_in_for: str = ""
    """What vLLM would really run on this GPU, if that is not `peer`."""

    def __str__(self) -> str:
        return f"{self.group} {self.shape}"

    @property
    def speed_up(self) -> float | None:
        return self.vllm_us / self.ours_us if self.ours_us and self.vllm_us else None

    @property
    def named_peer(self) -> str:
        return self.peer + (self.stands_in_for and f", standing in for {self.stands_in_for}")

    @property
    def has_failed(self) -> bool:
        return self.ours_us is None and not self.note.startswith("skipped")


@dataclass
class Engine:
    model_class: str = ""
    start_up_s: float | None = None
    launches_a_layer: float | None = None
    decode_against_prefill: float | None = None
    error: str = ""


@dataclass(kw_only=True)
class Rank:
    """What is known of a deployment's engines, but for their times."""

    name: str
    """The `group` of its rows."""
    layers: int
    drafted: int
    max_model_len: int
    first_batch: int
    """The one at which launches are counted."""
    ours: Engine
    peer: Engine | None = None
    against_peer: float | None = None
    """The median difference between our log-probabilities and the peer's."""


@dataclass
class Run:
    machine: dict[str, Any]
    results: list[Result]
    ranks: list[Rank] = field(default_factory=list)

    @property
    def has_times(self) -> bool:
        return any(result.ours_us for result in self.results)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=1)


def load(folder: Path) -> Run:
    """What this release or an earlier one wrote to `folder`."""
    import pydantic

    path = folder / RESULTS
    try:
        content = read_json(path, allow_mark=True)
        if (version := content.get("format", 1)) > FORMAT:
            raise ValueError(f"its format is {version}, and this release reads up to {FORMAT}")
        if "vllm-dsv4-rocm" not in content["machine"]:
            raise ValueError("another program wrote it")
        return pydantic.TypeAdapter(Run).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise SetupError(f"Cannot read {path} ({where}: {first['msg']}). {_REMEDY}") from None
    except SetupError as error:
        cause = str(error).rpartition(". ")[0]  # Its remedy is for a checkpoint's files.
        raise SetupError(f"{cause}. {_REMEDY}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"Cannot read {path} ({one_line(error)}). {_REMEDY}") from None
