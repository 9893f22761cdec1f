"""What CONTRIBUTING.md asks of every kernel, and what the registry promises."""

import ast
import copy
import inspect
import re
import sys
from pathlib import Path

import pytest
import triton.language as tl

import dsv4_kernels
from dsv4_kernels.cases import QUICK_CASES, served
from dsv4_kernels.groups import constant
from dsv4_kernels.registry import OPS
from vllm_dsv4_rocm.backends.interface import FAMILIES

NODES = [
    node
    for path in Path(dsv4_kernels.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]
KERNELS = [n for n in NODES if isinstance(n, ast.FunctionDef) and n.name.endswith("_kernel")]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_states_its_grid(kernel):
    assert "Grid: (" in (ast.get_docstring(kernel) or "")


def test_no_launch_has_more_than_eight_positional_arguments():
    calls = [node for node in NODES if isinstance(node, ast.Call)]
    launches = [call for call in calls if re.match(r"\w+_kernel\[", ast.unparse(call.func))]
    assert len(launches) >= len(KERNELS) - 1  # FlyDSL launches in another way.
    for launch in launches:
        assert len(launch.args) <= 8, ast.unparse(launch.func)
        assert not any(isinstance(argument, ast.Starred) for argument in launch.args)


def test_no_kernel_unpacks_a_tuple_within_a_tuple():
    """Triton 3.6 raises TypeError as it hashes such a function."""
    for function in (node for node in NODES if isinstance(node, ast.FunctionDef)):
        if any("triton.jit" in ast.unparse(each) for each in function.decorator_list):
            for node in ast.walk(function):
                if isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Store):
                    assert not any(isinstance(x, ast.Tuple) for x in node.elts), function.name


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_whole(name):
    op = OPS[name]
    _gpu, *parameters = inspect.signature(op.triton).parameters.values()
    assert parameters == list(inspect.signature(op.reference).parameters.values())
    assert op.triton.__doc__ and op.family in FAMILIES
    assert name in served._SERVED and any(case.op == name for case in QUICK_CASES)


def test_a_launch_finds_its_globals_unchanged_by_identity():
    """Triton compares each with a deep copy, which is slow for a bare `tl.constexpr`."""
    modules = [module for name, module in sys.modules.items() if name.startswith("dsv4_kernels.")]
    constants = {
        f"{module.__name__}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, tl.constexpr)
    }
    assert "dsv4_kernels.ops.top_k._MIN_RANK" in constants
    for name, value in constants.items():
        assert (value != copy.deepcopy(value)) is False, name


def test_constants_still_differ_by_value():
    assert constant(4) != constant(5) and constant(4) != 5
    assert not any(constant(4) != same for same in (4, constant(4.0), tl.constexpr(4)))
