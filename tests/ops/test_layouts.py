"""A kernel that is given no stride would read a strided view as other numbers, silently."""

import pytest
import torch
from torch.utils import _pytree as pytree
from triton.runtime.interpreter import InterpretedFunction

from dsv4_kernels.cases import QUICK_CASES, Rng
from dsv4_kernels.gpus import INTERPRETER
from dsv4_kernels.registry import OPS

pytestmark = pytest.mark.cpu


def every_other(tensor):
    return torch.stack((tensor, tensor), -1)[..., 0]


@pytest.mark.parametrize("case", QUICK_CASES, ids=str)
def test_a_strided_argument_is_copied_or_refused(case, monkeypatch):
    launched, misread = [], set()
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda _, *args, **named: launched.append(named)
    )
    leaves, tree = pytree.tree_flatten(case.make(Rng(torch.device("cpu"))).args)
    launcher = OPS[case.op].on(INTERPRETER)
    launcher(*tree.unflatten(leaves))
    assert launched
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor) or leaf.numel() < 2:
            continue
        launched.clear()
        view = every_other(leaf)
        try:
            launcher(*tree.unflatten([*leaves[:i], view, *leaves[i + 1 :]]))
        except ValueError as error:
            assert "contiguous" in str(error)
            continue
        misread |= {
            name
            for arguments in launched
            for name, given in pytree.tree_leaves_with_path(arguments)
            if isinstance(given, torch.Tensor) and given.data_ptr() == view.data_ptr()
        }
    assert not sorted(map(pytree.keystr, misread))
