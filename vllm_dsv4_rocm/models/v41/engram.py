"""Engram: a layer's memory of n-grams. Each rank looks up some heads, and projects those."""

import functools
import itertools

import torch
from torch import nn
from transformers import AutoTokenizer
from vllm.config import VllmConfig

from dsv4_kernels.dims import HC_MULT
from dsv4_kernels.ops.engram import Hashing, History
from vllm_dsv4_rocm.checkpoint.spec import EngramSpec, ModelSpec
from vllm_dsv4_rocm.compat import vllm_v41
from vllm_dsv4_rocm.errors import SetupError, one_line
from vllm_dsv4_rocm.models.layers import linear
from vllm_dsv4_rocm.models.layers.parameters import parameter
from vllm_dsv4_rocm.models.layers.tokens import Tokens
from vllm_dsv4_rocm.models.v41.engram_table import EngramTable
from vllm_dsv4_rocm.runtime.state import Runtime


@functools.cache
def _tokenizers_classes(name: str, revision: str | None) -> tuple[list[int], int]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Engram needs the model's tokenizer, and {name} has none: {one_line(error)}"
        ) from error
    return vllm_v41.build_compressed_token_map(tokenizer)


def _token_classes(config: VllmConfig, spec: ModelSpec, runtime: Runtime) -> list[int]:
    """Without real weights no class matters, so no tokenizer is needed."""
    assert spec.engram is not None
    wanted, model = spec.engram.compressed_vocab_size, config.model_config
    if runtime.is_skeleton or config.load_config.load_format == "dummy":
        return [token % wanted for token in range(spec.vocab_size)]
    classes, found = _tokenizers_classes(model.tokenizer, model.tokenizer_revision)
    if found != wanted or len(classes) <= spec.engram.pad_token_id:
        raise SetupError(
            f"The tokenizer has {found} classes of token, and the Engram tables were made for "
            f"{wanted}. Serve the model with its own tokenizer."
        )
    return classes


def _heads(spec: EngramSpec, layer: int) -> list[tuple[int, int, int]]:
    """Each one's tokens, rows and first row, as in `Hashing`."""
    primes = spec.primes[layer]
    lengths = (2 + head // spec.n_heads for head in range(spec.num_heads))
    return list(zip(lengths, primes, itertools.accumulate(primes, initial=0), strict=False))


class Engram(nn.Module):
    classes: torch.Tensor
    multipliers: torch.Tensor
    heads: torch.Tensor

    def __init__(
        self, config: VllmConfig, spec: ModelSpec, index: int, runtime: Runtime, prefix: str
    ) -> None:
        super().__init__()
        sizes = spec.engram
        assert sizes is not None
        self.ops, self._eps, ranks = runtime.ops, spec.rms_norm_eps, runtime.collectives
        share = sizes.num_heads // ranks.size
        heads = _heads(sizes, index)[ranks.rank * share :][:share]
        rows = range(heads[0][2], heads[-1][2] + heads[-1][1])
        self.embed = EngramTable(config, runtime, rows, sizes.head_dim)
        self.wkv = linear.row_parallel(
            sizes.num_heads * sizes.head_dim,
            (HC_MULT + 1) * spec.hidden_size,
            linear.method(spec, runtime),
            f"{prefix}.wkv",
        )
        self.q_weight = parameter(HC_MULT, spec.hidden_size, dtype=torch.bfloat16)
        self.k_weight = parameter(HC_MULT, spec.hidden_size, dtype=torch.bfloat16)

        classes = _token_classes(config, spec, runtime)
        self._pad_class = classes[sizes.pad_token_id]
        with torch.device("cpu"):
            (multipliers,) = vllm_v41.compute_hash_multipliers(
                (index,), sizes.max_ngram_size, sizes.compressed_vocab_size
            )
            tables = {
                "classes": torch.tensor(classes, dtype=torch.int32),
                "multipliers": multipliers,
                "heads": torch.tensor([(n, prime, row - rows.start) for n, prime, row in heads]),
            }
        for name, table in tables.items():
            self.register_buffer(name, table.to(runtime.device), persistent=False)

    def look_up(self, history: History) -> torch.Tensor:
        """It needs only token ids, so it can run long before its layer."""
        hashing = Hashing(self.classes, self._pad_class, self.multipliers, self.heads)
        return self.ops.engram_lookup(history, hashing, self.embed.table)

    def forward(self, states: torch.Tensor, rows: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        """`states` are of this rank's `tokens`, and the `rows` from `look_up` of all."""
        keys_and_value = tokens.reduce(self.wkv(rows))
        return self.ops.engram_gate(states, keys_and_value, self.q_weight, self.k_weight, self._eps)
