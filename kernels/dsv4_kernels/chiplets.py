"""An order of programs for GPUs whose chiplets each have an L2 cache of their own."""

import triton
import triton.language as tl


@triton.jit
def reorder(program, num_programs, run, CHIPLETS: tl.constexpr):
    """Renumber the programs, so that each `run` of neighbours shares a chiplet.

    The GPU deals programs out to its chiplets in turn. With 4 chiplets and runs of 2:

        program   0 1 2 3 4 5 6 7   8 9
        chiplet   a b c d a b c d   a b
        result    0 2 4 6 1 3 5 7   8 9     an incomplete last round keeps its order

    Short runs, and not one stretch for each chiplet, keep uneven work balanced.
    """
    if CHIPLETS > 1:
        place = program % (CHIPLETS * run)
        first = program - place
        reordered = first + place % CHIPLETS * run + place // CHIPLETS
        program = tl.where(first + CHIPLETS * run <= num_programs, reordered, program)
    return program
