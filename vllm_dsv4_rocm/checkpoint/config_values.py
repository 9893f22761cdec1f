"""The values of a config.json: the types that vLLM demands, and the sizes that we read."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from vllm_dsv4_rocm.errors import SetupError

MAX_COUNTS = {
    "num_hidden_layers": 512,
    "num_hash_layers": 512,
    "num_nextn_predict_layers": 16,
    "n_mtp_layers": 16,
    "n_routed_experts": 4096,
    "n_shared_experts": 64,
    "o_groups": 1024,
    "hc_sinkhorn_iters": 1024,
    "vocab_size": 1 << 22,
    "max_position_embeddings": 1 << 26,
    "original_max_position_embeddings": 1 << 26,
}
MAX_OTHER_COUNT = 1 << 17
MAX_REAL = 1e12

_KINDS = {
    bool: "true or false, without quotes",
    int: "a whole number, without a decimal point",
    float: "a number with a decimal point, such as 10.0",
    str: "a string",
}
# vLLM reads the config through transformers, which converts nothing: 10 is no float there.
_TYPED_KEYS = {
    bool: "norm_topk_prob tie_word_embeddings",
    int: """
        vocab_size hidden_size moe_intermediate_size num_hidden_layers num_attention_heads
        num_key_value_heads head_dim q_lora_rank num_experts_per_tok n_routed_experts
        n_shared_experts max_position_embeddings hc_mult hc_sinkhorn_iters sliding_window o_groups
        o_lora_rank index_n_heads index_head_dim index_topk num_nextn_predict_layers
    """,
    float: "routed_scaling_factor hc_eps swiglu_limit rms_norm_eps",
    str: "scoring_func hidden_act",
}


def shown(value: Any) -> str:
    """Any value, short and on one line."""
    return reprlib.repr(value)


class Values:
    """Each method gives a checked value, or raises an error that names the key."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def refusal(self, key: str, wanted: str) -> SetupError:
        value = shown(self.config.get(key))
        return SetupError(f"The config's {key} is {value}; it must be {wanted}.")

    def check_types(self) -> None:
        for kind, keys in _TYPED_KEYS.items():
            for key in keys.split():
                if key in self.config and type(self.config[key]) is not kind:
                    raise self.refusal(key, _KINDS[kind])

    def get(self, key: str, default: Any = None) -> Any:
        value = self.config.get(key)
        if value is None and default is None:
            raise SetupError(f"The config lacks {key}. Restore the model's own config.json.")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, step: int = 1, least: int = 1) -> int:
        value, most = self.get(key, default), MAX_COUNTS.get(key, MAX_OTHER_COUNT)
        if type(value) is not int or value < least or value % step:
            kind = f"a positive multiple of {step}" if step > 1 else f"an integer from {least} up"
            raise self.refusal(key, kind)
        if value > most:
            raise self.refusal(key, f"at most {most:,}, the plugin's limit")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= MAX_REAL:
            raise self.refusal(key, f"a positive number up to {MAX_REAL:g}")
        return float(value)

    def listed(self, key: str, allowed: Collection[Any], least: int) -> list[Any]:
        values = self.get(key, [])
        if not isinstance(values, list | tuple) or len(values) < least:
            raise self.refusal(key, f"a list of {least} or more entries")
        for value in values:
            if type(value) not in (int, str) or value not in allowed:
                choices = shown(list(allowed))
                raise SetupError(f"The config's {key} holds {shown(value)}, not one of {choices}.")
        return list(values)

    def section(self, key: str) -> "Values":
        if not isinstance(section := self.get(key), Mapping):
            raise self.refusal(key, "an object")
        return Values(section)
