"""The order of programs on a GPU with chiplets."""

import pytest
import torch
import triton
import triton.language as tl

from dsv4_kernels import chiplets


@triton.jit
def _order_kernel(out_ptr, run, CHIPLETS: tl.constexpr):
    program = tl.program_id(0)
    tl.store(out_ptr + program, chiplets.reorder(program, tl.num_programs(0), run, CHIPLETS))


@pytest.mark.parametrize(("count", "run"), [(7, 2), (16, 2), (53, 3), (64, 4)])
def test_every_program_runs_once_and_beside_its_neighbours(count, run, device):
    order = torch.empty(count, dtype=torch.int32, device=device)
    _order_kernel[(count,)](order, run, 8)
    assert sorted(order.tolist()) == list(range(count))
    in_whole_rounds = count - count % (8 * run)
    chiplet = (order.argsort()[:in_whole_rounds] % 8).view(-1, run)
    assert chiplet.tolist() == [[i % 8] * run for i in range(len(chiplet))]
