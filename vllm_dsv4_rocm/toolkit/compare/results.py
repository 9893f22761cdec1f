"""A comparison's results, as results.json holds them."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from vllm_dsv4_rocm.checkpoint.files import read_json
from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.compare.conversations import Load
from vllm_dsv4_rocm.toolkit.folders import RESULTS

FORMAT = {"command": "compare", "format": 1}


@dataclass(kw_only=True)
class Point:
    """One server at one concurrency."""

    concurrency: int
    ttft_ms: float
    """The median time to a turn's first token."""
    p90_ttft_ms: float
    user_rate: float
    """Tokens a second within a reply, from the median time a token."""
    gpu_rate: float
    """All replies' tokens a second, for each GPU."""
    hit_rate: float
    """The share of prompt tokens that the prefix cache held."""
    least_hit_rate: float
    """What it is if every turn finds the one before."""
    drafts: int
    acceptance_length: float | None


@dataclass(kw_only=True)
class Server:
    title: str
    source: str
    command: str
    gpus: int
    start_up_s: float | None = None
    gauges: list[str] = field(default_factory=list)
    """The plugin's own, from /metrics. Stock vLLM has none."""
    points: list[Point] = field(default_factory=list)
    cold_ms: float | None = None
    """The time to the first token of a history that it has not seen. It is measured last."""
    error: str = ""


@dataclass
class Difference:
    """Medians, between the two servers' log-probabilities of the same tokens."""

    prompt: float
    reply: float
    """Our server decoded these tokens, and the other read them as a prompt."""
    unrelated: float
    """For scale: between those of different tokens."""


@dataclass(kw_only=True)
class Run:
    machine: dict[str, str]
    model: str
    layers: int
    is_slice: bool
    has_real_weights: bool
    is_on_cpu: bool
    load: Load
    drafted: int
    acceptance_length: float | None
    ours: Server
    stock: Server
    difference: Difference | None = None

    @property
    def servers(self) -> tuple[Server, Server]:
        return self.ours, self.stock

    @property
    def is_finished(self) -> bool:
        return all(server.cold_ms is not None for server in self.servers)

    def to_json(self) -> str:
        return json.dumps(FORMAT | dataclasses.asdict(self), indent=1)


def check_folder(folder: Path) -> None:
    if read_json(folder / RESULTS).get("command") != FORMAT["command"]:
        raise SetupError(f"`compare` did not write {folder}.")
