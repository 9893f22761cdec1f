"""What the tests of `split` share."""

import os

import psutil

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit.split import layout


def free_ports():
    """A --port whose followers are free too, below those that the kernel hands out."""
    sides = [layout.Side(name, [], []) for name in ("prefill", "decode")]
    for port in range(10_000 + os.getpid() % 2000 * 4, 30_000, 304):
        try:
            layout.check_ports(layout.LOOPBACK, port, sides)
        except SetupError:
            continue
        return port
    raise AssertionError("no ports are free")


def has_ended(process):
    """A container may have nothing that reaps orphans."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
