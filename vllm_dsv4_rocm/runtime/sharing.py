"""When tensor-parallel ranks share out the work that each would otherwise repeat."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsv4_kernels.batch import MIN_PREFILL_TOKENS, Run
from vllm_dsv4_rocm import settings

MIN_SHARED_TOKENS = MIN_PREFILL_TOKENS
"""No shorter step shares its tokens, whatever a flag or a timing says."""
USUAL_CONTEXT = 1 << 17
"""A decode graph serves every length up to the limit, and is judged at this one."""


@dataclass
class Sharing:
    """All ranks of a group must hold the same values. The defaults share nothing."""

    min_tokens: float = math.inf
    """From this many tokens, a step's mHC and replicated projections are shared by token."""
    fixed_cost: float = math.inf
    row_cost: float = 0
    """What gathering the indexer's picks costs, once and for each token, in logits computed."""
    times_tokens: bool = False
    times_indexer: bool = False
    """Whether start-up is still to time these."""

    def indexer_pays(self, size: int, run: Run, compress_ratio: int) -> bool:
        context = run.max_seq_len if run.prefills else min(run.max_seq_len, USUAL_CONTEXT)
        num_tokens = run.stop - run.start
        saved = (num_tokens - math.ceil(num_tokens / size)) * (context // compress_ratio)
        return saved > self.fixed_cost + num_tokens * self.row_cost

    @contextlib.contextmanager
    def tokens_forced(self, are_shared: bool) -> Iterator[None]:
        before, self.min_tokens = self.min_tokens, MIN_SHARED_TOKENS if are_shared else math.inf
        try:
            yield
        finally:
            self.min_tokens = before

    def may_share_tokens(self, num_tokens: int) -> bool:
        """Now, or after the timing."""
        return num_tokens >= (MIN_SHARED_TOKENS if self.times_tokens else self.min_tokens)


def for_engine(config: Any, flags: settings.Settings) -> Sharing:
    """With `auto`, nothing is shared until a timing finds that it pays."""
    parallel = config.parallel_config
    if parallel.tensor_parallel_size == 1:
        return Sharing()
    # With data parallelism, vLLM's MoE layer does its own sums.
    tokens = flags.share_tokens if parallel.data_parallel_size == 1 else False
    return Sharing(
        min_tokens=MIN_SHARED_TOKENS if tokens else math.inf,
        fixed_cost=0 if flags.share_indexer else math.inf,
        times_tokens=tokens is None,
        times_indexer=flags.share_indexer is None,
    )
