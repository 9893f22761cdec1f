"""While drafts are verified, the host knows only bounds. Attention must not take them as exact."""

from types import SimpleNamespace

import pytest
import torch

from dsv4_kernels.cases import RandomBatch, Rng, attention
from dsv4_kernels.cases.random_batch import WINDOW
from dsv4_kernels.device import detect
from dsv4_kernels.registry import OPS, triton_ops

DRAFTED = 63


def built_batch(step, believed, ops):
    """From our builder, for a host that believes in these requests."""
    from vllm_dsv4_rocm.models.layers.metadata import WindowBuilder

    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=256, max_num_seqs=4),
        model_config=SimpleNamespace(hf_config=SimpleNamespace(sliding_window=WINDOW)),
        compilation_config=SimpleNamespace(
            static_forward_context={"cache": SimpleNamespace(runtime=SimpleNamespace(ops=ops))}
        ),
        uniform_decode_query_len=1 + DRAFTED,
    )
    query_start_loc, seq_lens, slot_mapping, *_ = step.span_inputs
    cached, new = torch.tensor(believed).unbind(1)
    common = SimpleNamespace(
        num_actual_tokens=step.num_tokens,
        causal=True,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        slot_mapping=slot_mapping,
        block_table_tensor=None,
        query_start_loc_cpu=torch.nn.functional.pad(new.cumsum(0), (1, 0)),
        seq_lens_cpu_upper_bound=cached + new,
        max_query_len=int(new.max()),
        max_seq_len=int((cached + new).max()),
    )
    return WindowBuilder(None, ["cache"], config, seq_lens.device).build(0, common).batch


def test_attention_gives_the_references_result_after_rejected_drafts(device):
    step, ops = RandomBatch(Rng(device), [(3, 64)]), triton_ops(detect(device))
    queries, keys, exact, out = attention.sparse_mla(step, 2, None).args
    expected = torch.empty_like(out)
    OPS["sparse_mla"].reference(queries, keys, exact, expected)
    ops.sparse_mla(queries, keys, built_batch(step, [(3 + DRAFTED, 64)], ops), out)
    assert (out - expected).float().norm() < 2**-7 * expected.float().norm()


@pytest.mark.parametrize(
    ("true", "believed"),
    [([(251, 64)], [(314, 64)]), ([(140, 63), (200, 64)], [(140, 64), (201, 63)])],
    ids=["63 drafts were rejected", "the GPU moved a draft to another request"],
)
def test_only_exact_figures_reach_a_table_of_prefills(true, believed, device):
    step = RandomBatch(Rng(device), [*true, (7, 65)])
    short, long = built_batch(step, [*believed, (7, 65)], triton_ops(detect(device))).runs
    assert short.prefills is None and short.max_seq_len >= max(map(sum, true))
    assert long.start == sum(new for _, new in true)
    assert long.prefills.table.tolist() == [[len(true), 0, 65, 72, 0]]
