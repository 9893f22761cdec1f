"""Run a function in another process, and get its result or its exception back."""

import functools
import os
import traceback

from vllm_dsv4_rocm.toolkit.worker import Worker

# Each pytest worker has one core to give.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _outcome(function):
    try:
        return function(), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, error


@functools.cache
def _compiling():
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return Worker(int, kept | ONE_THREAD)


def in_child(function, *args, **options):
    """Where Triton compiles. In pytest's own process, `conftest.py` makes it interpret."""
    result, error = _compiling().call(None, _outcome, functools.partial(function, *args, **options))
    if error is not None:
        raise error
    return result
