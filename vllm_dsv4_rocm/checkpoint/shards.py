"""What an engine must know of a folder's shards before it loads their tensors."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from vllm_dsv4_rocm.checkpoint import headers, inventory, schema
from vllm_dsv4_rocm.checkpoint.spec import ModelSpec
from vllm_dsv4_rocm.errors import SetupError


def _names(shards: Iterable[Path]) -> dict[Path, list[str]]:
    """Ten times as fast as `headers.read_header`, which checks every entry."""
    found = {}
    for shard in shards:
        with safe_open(shard, "pt") as file:
            found[shard] = file.keys()
    return found


def as_indexed(
    folder: Path, weights: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Of a tensor that several shards hold, only the copy that the index names.

    A fine-tune may be published as the base's shards and one more. vLLM reads every copy.
    """
    homes = headers.index(folder) if any(folder.rglob("*.safetensors")) else {}
    doubled = {name for _, name in headers.stale_copies(homes, _names(set(homes.values())))}
    given = set()
    for name, tensor in weights:
        if name not in doubled:
            yield name, tensor
        elif name in homes and name not in given:
            given.add(name)
            with safe_open(homes[name], "pt") as file:
                yield name, file.get_tensor(name)


def check_draft(folder: Path, spec: ModelSpec) -> None:
    """Raise if the draft's tensors are not as `spec` implies. It would load after its target."""
    homes = headers.index(folder)
    held = _names(set(homes.values()) or headers.visible(folder, "*.safetensors"))
    stale, described = headers.stale_copies(homes, held), []
    for shard, names in held.items():
        if own := [name for name in names if schema.canonical_name(name).startswith("mtp.")]:
            stored = headers.read_header(shard)
            described += [(name, *stored[name]) for name in own if (shard, name) not in stale]
    if causes := inventory.draft_mismatches(spec, described):
        raise SetupError(" ".join(causes))
