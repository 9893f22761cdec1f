"""A pool with no GPU, whose times are made up from how far each tile is from a chosen one."""

import math
import random
from concurrent.futures import Future

from dsv4_kernels.tiles import Tile
from vllm_dsv4_rocm.toolkit.tune.work import tile_in, trace

_COMPILER_OPTIONS = vars(Tile()).keys() - {"num_warps"}
_BY_OP = {"experts": 8, "linears": 2, "route_up": 2}


def distance(tile, best):
    """The doublings, stages and switches between two tiles."""
    if tile is None or best is None:
        return 0 if tile is best else 6
    total = 0
    for name in vars(tile).keys() - _COMPILER_OPTIONS:
        ours, theirs = getattr(tile, name), getattr(best, name)
        if name == "num_stages":
            total += abs(ours - theirs)
        elif type(ours) is type(theirs) is int and ours and theirs:
            total += abs(math.log2(ours / theirs))
        else:
            total += ours != theirs
    return total


class MadeUpPool:
    jobs = 14

    def __init__(self, best, noise=0.0):
        self.best, self.noise, self.random = best, noise, random.Random(0)
        self.compiles, self.timings, self.checked = 0, 0, []

    def truth(self, gpu, work):
        slots = trace(gpu, work.launch).slots
        away = sum(distance(tile_in(gpu, slot), tile_in(self.best, slot)) for slot in slots)
        return 10 * _BY_OP.get(work.launch.op, 1) * (1 + 0.06 * away)

    def build(self, gpu, launches):
        self.compiles += 1

    def compile(self, gpu, launches):
        done = Future()
        try:
            done.set_result(self.build(gpu, launches))
        except Exception as error:
            done.set_exception(error)
        return done

    def microseconds(self, gpu, work):
        self.timings += 1
        return self.truth(gpu, work) * (1 + self.random.uniform(-self.noise, self.noise))

    def check(self, gpu, launch):
        self.checked.append(launch)
