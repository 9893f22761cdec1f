"""A process in which Triton compiles. In pytest's own, `conftest.py` makes it interpret."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


def _prepare():
    os.environ.pop("TRITON_INTERPRET", None)
    # Each pytest worker has one core to give.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def in_child(function, *args, **options):
    """Inputs `function` there. Its module must not import `conftest.py`."""
    try:
        return _pool().submit(function, *args, **options).result()
    except BrokenProcessPool:
        _pool.cache_clear()  # So that a crash fails only the test that caused it.
        raise
