"""What an engine's process is asked to do, and what it reports."""

import dataclasses
import pickle
from dataclasses import field
from pathlib import Path
from typing import ClassVar

from vllm_dsv4_rocm.toolkit.bench.plans import Plan, Requests, Turn


@dataclasses.dataclass
class Figures:
    """What one engine has measured so far."""

    model_class: str = ""
    start_up_s: float | None = None
    log_probabilities: list[float] = field(default_factory=list)
    drift: float | None = None
    """The median difference of log-probabilities between decoding and prefilling."""
    prefill_us: dict[Requests, float] = field(default_factory=dict)
    turn_us: dict[Turn, float] = field(default_factory=dict)
    step_us: dict[Requests, float] = field(default_factory=dict)
    layers_us: dict[Requests, float] = field(default_factory=dict)
    launches: dict[Requests, float] = field(default_factory=dict)
    """In one replay of the layers' graph."""
    note: str = ""
    error: str = ""


@dataclasses.dataclass(frozen=True)
class Job:
    FILE: ClassVar[str] = "job.pickle"

    plan: Plan
    is_ours: bool
    folder: Path
    """A temporary one of its own."""
    log: Path
    timeline: Path | None = None

    def __str__(self) -> str:
        return f"{self.plan.name}, {'ours' if self.is_ours else 'the peer'}"

    def save(self, figures: Figures) -> None:
        """In one move, since the parent may be reading."""
        draft = self.folder / "draft.pickle"
        draft.write_bytes(pickle.dumps(figures))
        draft.replace(self.folder / "figures.pickle")

    def figures(self) -> Figures:
        saved = self.folder / "figures.pickle"
        return pickle.loads(saved.read_bytes()) if saved.exists() else Figures()
