"""What would stop vLLM from serving a checkpoint, found without reading a weight."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_dsv4_rocm.checkpoint import files, headers, locate, memory, spec
from vllm_dsv4_rocm.errors import SetupError, one_line

_RESTORE = "Restore the model's own config.json."
_FORMAT_KEYS = ("quantization_config", "expert_dtype", "vision_n_layers")


def folder_of(model: str) -> Path:
    return locate.folder(model) or locate.downloaded(model)


def _handed_over(content: Mapping[str, Any]) -> str | None:
    """A format that we do not read and vLLM's class does, in words."""
    scheme = content.get("quantization_config")
    scheme = scheme if isinstance(scheme, Mapping) else {}
    is_known = scheme.get("quant_method") == "quark" or scheme.get("moe_quant_algo")
    return spec.foreign_format(content) if is_known or content.get("vision_n_layers") else None


def _rope_problems(content: Mapping[str, Any]) -> list[str]:
    """Without YaRN the model starts, and rotates its compressed rows by the wrong angles."""
    rope = content.get("rope_scaling") or content.get("rope_parameters")
    if isinstance(rope, Mapping):
        rope = rope.get("compress", rope)
    if not isinstance(rope, Mapping) or rope.get("rope_type", rope.get("type")) != "yarn":
        return [f"The config has no rope_scaling of type yarn, which V4 needs. {_RESTORE}"]
    return [
        f"The config's rope_scaling has no {key} of 1 or more. {_RESTORE}"
        for key in ("factor", "original_max_position_embeddings")
        if type(rope.get(key)) not in (int, float) or not rope[key] >= 1
    ]


def _type_problems(content: Mapping[str, Any]) -> list[str]:
    """Ask the class through which vLLM reads the config, which is strict about every type."""
    from transformers import DeepseekV4Config

    # V4 has no labels, and the class would make a name for each.
    fields = {key: value for key, value in content.items() if key != "num_labels"}
    try:
        DeepseekV4Config.from_dict(copy.deepcopy(fields))
    except Exception as error:  # It raises its validators' errors as they come.
        return [f"vLLM rejects the config ({one_line(error.__cause__ or error)}). {_RESTORE}"]
    return []


def _tokenizer_problems(folder: Path) -> list[str]:
    from tokenizers import Tokenizer

    main, options = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not main.exists():
        return [
            f"{folder} has no tokenizer.json. Download it, or add --skip-tokenizer-init here "
            "if vLLM is to use another tokenizer or none."
        ]
    try:
        for path in filter(Path.exists, (main, options)):
            files.read_json(path)
        Tokenizer.from_file(str(main))
    except SetupError as error:
        return [str(error)]
    except Exception as error:  # The library raises a bare Exception.
        return [f"{main} is not a tokenizer ({one_line(error)}). Download it again."]
    return []


def _figures(described: spec.ModelSpec) -> dict[str, Any]:
    layouts = {f"TP{n}": (n, 1) for n in (1, 2, 4, 8) if described.o_groups % n == 0}
    return {
        "format": described.expert_format,
        "layers": described.num_layers,
        "weights_gib_a_rank": {
            name: round(memory.weight_bytes(described, *ranks) / 2**30, 1)
            for name, ranks in (layouts | {"DP8": (1, 8)}).items()
        },
        "cache_gib_a_million_tokens": round(memory.cache_bytes(described, 1 << 20) / 2**30, 1),
    }


def report(model: str, needs_tokenizer: bool = True) -> dict[str, Any]:
    """`problems` stop the model or spoil its answers. `notes` say what was not checked."""
    try:
        folder = folder_of(model)
        content = files.read_json(folder / "config.json")
        foreign = _handed_over(content)
        kept = {k: v for k, v in content.items() if not foreign or k not in _FORMAT_KEYS}
        described = spec.parse(kept)
        problems, notes = headers.check(folder, None if foreign else described)
    except SetupError as error:
        return {"problems": [str(error)], "notes": []}
    problems += _rope_problems(content) or _type_problems(content)
    problems += _tokenizer_problems(folder) if needs_tokenizer else []
    if foreign:
        notes.append(
            f"The checkpoint has {foreign}, so vLLM's own class serves it, "
            "and its tensors were not compared with the config."
        )
    found = {"problems": problems, "notes": notes}
    return found if foreign else found | _figures(described)
